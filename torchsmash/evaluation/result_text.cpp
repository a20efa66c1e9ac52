#include "torchsmash/evaluation/result_text.h"

#include "torchsmash/fail.h"

namespace torchsmash {

std::string json_text(const nlohmann::json& value, int indent) {
  return value.dump(indent, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string value_text(const MetricResult& result) {
  std::string text = fmt::format("{:.5g}", result.value);
  if (result.standard_error) text += fmt::format(" ± {:.2g}", *result.standard_error);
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
