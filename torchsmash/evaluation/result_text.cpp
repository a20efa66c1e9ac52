#include "torchsmash/evaluation/result_text.h"

#include <algorithm>
#include <cmath>

#include "torchsmash/base/fail.h"

namespace torchsmash {

std::string json_text(const nlohmann::json& value, int indent) {
  return value.dump(indent, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string value_text(const MetricResult& result) {
  const double error = result.standard_error.value_or(0);
  // Digits beyond the error's second significant digit would only be noise.
  const auto power = [](double number) { return std::floor(std::log10(std::abs(number))); };
  const double digits = error > 0 && result.value != 0
                            ? std::clamp(power(result.value) - power(error) + 2, 3.0, 6.0)
                            : 5;
  const bool is_count =
      error == 0 && result.value == std::round(result.value) && std::abs(result.value) < 1e15;
  std::string text = is_count || (std::abs(result.value) >= 1000 && std::abs(result.value) < 1e7)
                         ? fmt::format("{:.0f}", result.value)
                         : fmt::format("{:.{}g}", result.value, static_cast<int>(digits));
  if (result.standard_error)
    text += error >= 100 && error < 1e7 ? fmt::format(" ± {:.0f}", error)
                                        : fmt::format(" ± {:.2g}", error);
  if (result.protocol.contains("estimated") && result.protocol["estimated"] == true)
    text += " (estimate)";
  return text;
}

std::string protocol_text(const MetricResult& result) {
  std::vector<std::string> settings;
  for (const auto& [key, value] : result.protocol.items()) {
    settings.push_back(value.is_number_float() ? fmt::format("{}={:.4g}", key, value.get<double>())
                                               : fmt::format("{}={}", key, json_text(value)));
  }
  return fmt::format("{}", fmt::join(settings, " "));
}

std::string speed_text(const MetricResult& result) {
  const nlohmann::json& protocol = result.protocol;
  if (!protocol.contains("verdict") || !protocol.contains("speedup") ||
      !protocol["speedup"].is_number())
    return {};
  const auto speedup = protocol["speedup"].get<double>();
  if (protocol["verdict"] == "faster") return fmt::format("{:.2f}x as fast", speedup);
  if (protocol["verdict"] == "slower") return fmt::format("slower: {:.2f}x the speed", speedup);
  return "no measurable difference";
}

}  // namespace torchsmash
