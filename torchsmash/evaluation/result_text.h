// Formats metric results as human-readable text.
#pragma once

#include <string>

#include "torchsmash/evaluation/metric.h"

namespace torchsmash {

/// Returns text such as "12.3 ± 0.2", with a note if the value is an estimate.
std::string value_text(const MetricResult& result);

/// Returns the protocol as "key=value" pairs, separated by spaces.
std::string protocol_text(const MetricResult& result);

/// Returns text such as "1.52x as fast" or "no measurable difference", or an empty string if no
/// speeds were compared.
std::string speed_text(const MetricResult& result);

/// Serializes JSON, and replaces invalid UTF-8 because names may hold any bytes.
std::string json_text(const nlohmann::json& value, int indent = -1);

}  // namespace torchsmash
