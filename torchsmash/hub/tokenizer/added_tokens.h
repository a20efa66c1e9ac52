#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace torchsmash::hub {

struct AddedToken {
  std::string content;  ///< It is never empty.
  int32_t id = 0;
  bool strips_left = false;  ///< The token swallows the white space on that side.
  bool strips_right = false;
};

/// Finds the tokens, such as `<|endoftext|>`, that are matched whole before pre-tokenization.
class AddedTokens {
 public:
  void add(AddedToken token);

  /// Appends the ids of the leftmost, longest matches in valid UTF-8 `text`. The text around them
  /// goes to `encode_rest`, in order.
  void encode(std::string_view text, std::vector<int64_t>& ids,
              const std::function<void(std::string_view)>& encode_rest) const;

 private:
  const AddedToken* longest_at_start_of(std::string_view text) const;

  std::array<std::vector<AddedToken>, 256> by_first_byte_;
};

}  // namespace torchsmash::hub
