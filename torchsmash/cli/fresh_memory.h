#pragma once

#include "torchsmash/cli/commands.h"
#include "torchsmash/evaluation/metric.h"

namespace torchsmash::cli {

/// `inference_memory` for models that are named after their sources. A new process loads each and
/// calls it, so the figure has all that a program would need, and nothing of the other models.
class FreshMemory final : public BaseMetric {
 public:
  FreshMemory(const MetricInfo& info, std::string method, std::vector<std::string> libraries)
      : BaseMetric(info), method_(std::move(method)), libraries_(std::move(libraries)) {}

  MetricResult compute(const Model& model, const DataModule& data) override;

 private:
  std::string method_;
  std::vector<std::string> libraries_;
};

}  // namespace torchsmash::cli
