#pragma once

#include <nlohmann/json.hpp>

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace torchsmash::hub {

/// Stores many short strings in one buffer. Moving the list keeps its views valid.
class StringList {
 public:
  void push_back(std::string_view text) {
    bytes_.insert(bytes_.end(), text.begin(), text.end());
    ends_.push_back(bytes_.size());
  }

  size_t size() const { return ends_.size(); }

  std::string_view operator[](size_t index) const {
    const size_t begin = index == 0 ? 0 : ends_[index - 1];
    return {bytes_.data() + begin, ends_[index] - begin};
  }

 private:
  std::vector<char> bytes_;
  std::vector<size_t> ends_;
};

/// A parsed `tokenizer.json`. The vocabulary and the merges are stored separately, because as JSON
/// values they would take several times the memory.
struct TokenizerFile {
  nlohmann::json settings;  ///< Everything else; `model.vocab` and `model.merges` are left empty.
  StringList tokens;
  std::vector<int32_t> ids;    ///< One for each token.
  std::vector<double> scores;  ///< One for each token of a Unigram model.
  StringList merges;           ///< Left part, right part, left part and so on, by rank.
};

TokenizerFile parse_tokenizer_file(std::string_view text);

/// Returns the member `key` of `object`, or null if it has none.
const nlohmann::json& member(const nlohmann::json& object, const char* key);

/// Returns the member `key`, which must be an integer of at least zero, or `otherwise` if it has
/// none.
uint32_t count_in(const nlohmann::json& object, const char* key, uint32_t otherwise);

/// Returns the steps of a pipeline stage, with each `Sequence` flattened through its member `list`.
std::vector<nlohmann::json> steps_of(const nlohmann::json& stage, const char* list);

}  // namespace torchsmash::hub
