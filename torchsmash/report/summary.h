#pragma once

#include <vector>

#include "torchsmash/report/evaluation_report.h"

namespace torchsmash {

/// Returns one result for each metric that any model has, in the last model's order.
std::vector<const MetricResult*> metrics_in(const EvaluationReport& report);

/// Returns "html", "json" or "csv", and throws for any other extension.
std::string report_format(const std::filesystem::path& path);

}  // namespace torchsmash
