#include "torchsmash/hub/tokenizer/added_tokens.h"

#include <algorithm>
#include <utility>

#include "torchsmash/hub/tokenizer/unicode.h"

namespace torchsmash::hub {

void AddedTokens::add(AddedToken token) {
  by_first_byte_[static_cast<uint8_t>(token.content.front())].push_back(std::move(token));
}

void AddedTokens::encode(std::string_view text, std::vector<int64_t>& ids,
                         const std::function<void(std::string_view)>& encode_rest) const {
  // The search goes on inside swallowed white space, as in `tokenizers`, so `at` can trail `done`.
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const AddedToken* token = longest_at_start_of(text.substr(at));
    if (token == nullptr) {
      ++at;
      continue;
    }
    std::string_view before = text.substr(done, at - std::min(done, at));
    if (token->strips_left) before.remove_suffix(trailing_space(before));
    if (!before.empty()) encode_rest(before);
    ids.push_back(token->id);
    at += token->content.size();
    done = token->strips_right ? std::max(at, done) : at;
    if (token->strips_right) done += leading_space(text.substr(done));
  }
  if (done < text.size()) encode_rest(text.substr(done));
}

const AddedToken* AddedTokens::longest_at_start_of(std::string_view text) const {
  const AddedToken* longest = nullptr;
  for (const AddedToken& token : by_first_byte_[static_cast<uint8_t>(text.front())]) {
    if (!text.starts_with(token.content)) continue;
    if (longest == nullptr || token.content.size() > longest->content.size()) longest = &token;
  }
  return longest;
}

}  // namespace torchsmash::hub
