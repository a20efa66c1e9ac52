// Results as people read them.
#pragma once

#include <string>

#include "torchsmash/evaluation/metric.h"

namespace torchsmash {

/// Such as "12.3 ± 0.2", and marked if it is an estimate.
std::string value_text(const MetricResult& result);

/// Its settings as "key=value", with blanks between.
std::string protocol_text(const MetricResult& result);

/// Such as "1.52x as fast" or "no measurable difference"; empty if no speeds were compared.
std::string speed_text(const MetricResult& result);

/// With invalid UTF-8 replaced, as names may hold any bytes.
std::string json_text(const nlohmann::json& value, int indent = -1);

}  // namespace torchsmash
