#include "torchsmash/algorithms/algorithm.h"

#include <algorithm>
#include <cmath>

#include "torchsmash/fail.h"
#include "torchsmash/io/text.h"

namespace torchsmash {

std::string Option::allowed() const {
  if (default_value.is_boolean()) return "true or false";
  std::vector<std::string> parts = choices;
  if (default_value.is_number()) {
    parts.insert(parts.begin(), most == INT64_MAX ? fmt::format("{} and up", least)
                                                  : fmt::format("{} to {}", least, most));
  }
  const std::string last = parts.back();
  parts.pop_back();
  return parts.empty() ? last : fmt::format("{} or {}", fmt::join(parts, ", "), last);
}

std::optional<nlohmann::json> Option::parse(const nlohmann::json& value) const {
  nlohmann::json plain = value;
  if (value.is_string()) {
    const std::string word = normalized(value.get<std::string>());
    if (std::ranges::count(choices, word) > 0) return std::make_optional<nlohmann::json>(word);
    plain = nlohmann::json::parse(word, nullptr, /*allow_exceptions=*/false);
  }
  if (default_value.is_boolean()) {
    if (plain == 0 || plain == 1) plain = plain == 1;
    if (plain.is_boolean()) return std::make_optional(plain);
  } else if (default_value.is_number() && plain.is_number()) {
    constexpr double kLargestExact = 0x1p53;
    const auto number = plain.get<double>();
    if (number == std::trunc(number) && number >= static_cast<double>(least) &&
        number <= std::min(static_cast<double>(most), kLargestExact)) {
      return std::make_optional<nlohmann::json>(static_cast<int64_t>(number));
    }
  }
  return std::nullopt;
}

}  // namespace torchsmash
