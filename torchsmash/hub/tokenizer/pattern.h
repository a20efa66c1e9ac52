#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace torchsmash::hub {

/// A compiled pattern of a `tokenizer.json`. Threads can share one.
class Pattern {
 public:
  /// Compiles a regex in Oniguruma's syntax. What PCRE2 would read differently is rewritten or
  /// refused.
  static Pattern regex(std::string_view source);
  static Pattern literal(std::string_view text);
  /// Reads `{"Regex": ...}` or `{"String": ...}`.
  static Pattern from_json(const nlohmann::json& pattern);

  using Visitor = std::function<void(std::string_view piece, bool is_match)>;

  /// Visits, in order, the matches in valid UTF-8 `text` and the gaps between them. Empty pieces
  /// are skipped.
  void split(std::string_view text, const Visitor& visit) const;

 private:
  Pattern(std::string_view source, const std::string& pcre2_source, uint32_t options);

  std::shared_ptr<pcre2_real_code_8> code_;
};

/// Replaces each `from`, which is not empty, in any bytes.
std::string replaced(std::string_view text, std::string_view from, std::string_view to);

}  // namespace torchsmash::hub
