#include "torchsmash/base/options.h"

#include <algorithm>
#include <cmath>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash {
namespace {

/// Accepts text such as "2:4", or a list of two integers.
std::optional<nlohmann::json> parse_pair(const Option& option, nlohmann::json value) {
  if (value.is_string()) {
    const std::string text = normalized(value.get<std::string>());
    const size_t middle = text.find(option.separator);
    if (middle == std::string::npos) return std::nullopt;
    value = nlohmann::json::array({text.substr(0, middle), text.substr(middle + 1)});
  }
  if (!value.is_array() || value.size() != 2) return std::nullopt;
  const Option integer{.default_value = 0, .least = option.least, .most = option.most};
  const auto first = integer.parse(value[0]);
  const auto second = integer.parse(value[1]);
  if (!first || !second) return std::nullopt;
  return std::make_optional<nlohmann::json>(first->dump() + option.separator + second->dump());
}

/// Accepts a number, or a percentage such as "50%".
nlohmann::json parse_real(std::string_view text) {
  const bool is_percent = text.ends_with('%');
  const nlohmann::json number = parse_scalar(text.substr(0, text.size() - is_percent));
  return number.is_number() && is_percent ? nlohmann::json(number.get<double>() / 100) : number;
}

std::optional<nlohmann::json> as_text(const nlohmann::json& value) {
  if (value.is_null() || value.is_object()) return std::nullopt;
  std::vector<std::string> items;
  for (const nlohmann::json& item : value) {
    if (!item.is_string() && !item.is_number()) return std::nullopt;
    items.push_back(std::string(trim(as_typed(item))));
  }
  return std::make_optional<nlohmann::json>(fmt::to_string(fmt::join(items, "/")));
}

}  // namespace

std::array<int64_t, 2> split_pair(const nlohmann::json& value) {
  const auto text = value.get<std::string>();
  size_t middle = 0;
  const int64_t first = std::stoll(text, &middle);
  return {first, std::stoll(text.substr(middle + 1))};
}

std::string Option::allowed() const {
  if (default_value.is_boolean()) return "true or false";
  if (!form.empty()) return form;
  if (is_path()) return "the path of a file";
  std::vector<std::string> parts = choices;
  if (separator != 0) {
    parts.insert(parts.begin(),
                 fmt::format("two numbers from {} to {} as in 2{}4", least, most, separator));
  } else if (default_value.is_number()) {
    parts.insert(parts.begin(), most == INT64_MAX ? fmt::format("{} and up", least)
                                                  : fmt::format("{} to {}", least, most));
  }
  const std::string last = parts.back();
  parts.pop_back();
  return parts.empty() ? last : fmt::format("{} or {}", fmt::join(parts, ", "), last);
}

std::optional<nlohmann::json> Option::parse(const nlohmann::json& value) const {
  if (!form.empty()) return as_text(value);
  nlohmann::json plain = value;
  if (value.is_string()) {
    if (is_path()) return std::make_optional(value);
    const std::string word = normalized(value.get<std::string>());
    if (std::ranges::count(choices, word) > 0) return std::make_optional<nlohmann::json>(word);
    plain = default_value.is_number_float() ? parse_real(word) : parse_scalar(word);
  }
  if (separator != 0) return parse_pair(*this, value);
  if (default_value.is_boolean()) {
    if (plain == 0 || plain == 1) plain = plain == 1;
    if (plain.is_boolean()) return std::make_optional(plain);
  } else if (default_value.is_number() && plain.is_number()) {
    constexpr double kLargestExact = 0x1p53;
    const auto number = plain.get<double>();
    if (!(number >= static_cast<double>(least) &&
          number <= std::min(static_cast<double>(most), kLargestExact))) {
      return std::nullopt;
    }
    if (default_value.is_number_float()) return std::make_optional<nlohmann::json>(number);
    if (number == std::trunc(number))
      return std::make_optional<nlohmann::json>(static_cast<int64_t>(number));
  }
  return std::nullopt;
}

void parse_option_list(std::string_view list, nlohmann::json& options) {
  while (!trim(list).empty()) {
    const std::string_view item = list.substr(0, list.find(','));
    list.remove_prefix(std::min(list.size(), item.size() + 1));
    const size_t equals = item.find('=');
    if (equals == std::string_view::npos)
      fail("{:?} is no option; write key=value, and a list with / between", item);
    const std::string key = normalized(item.substr(0, equals));
    const std::string_view value = trim(item.substr(equals + 1));
    if (key == "include" || key == "exclude") {
      options[key].push_back(value);
    } else if (!options.emplace(key, value).second) {
      fail("the option {:?} is given twice", key);
    }
  }
}

}  // namespace torchsmash
