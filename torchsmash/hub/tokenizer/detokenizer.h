#pragma once

#include <nlohmann/json_fwd.hpp>

#include <functional>
#include <string>
#include <vector>

namespace torchsmash::hub {

/// Joins tokens into text, as the `decoder` of a `tokenizer.json` says.
class Detokenizer {
 public:
  using Tokens = std::vector<std::string>;

  /// Without settings, byte-level tokens give their bytes, and others are joined by spaces.
  Detokenizer(const nlohmann::json& settings, bool is_byte_level);

  /// The result can hold parts of UTF-8 characters.
  std::string join(Tokens tokens) const;

 private:
  std::vector<std::function<void(Tokens&)>> steps_;
};

}  // namespace torchsmash::hub
