#pragma once

#include "torchsmash/cli/commands.h"
#include "torchsmash/evaluation/metric.h"

namespace torchsmash::cli {

/// Measures `inference_memory` for a model whose name is its path or id. A new process loads and
/// calls it, so the figure includes all that a program would need, and nothing of other models.
class FreshMemory final : public BaseMetric {
 public:
  FreshMemory(const MetricInfo& info, std::string method, const Common& common)
      : BaseMetric(info), method_(std::move(method)), common_(common) {}

  MetricResult compute(const Model& model, const DataModule& data) override;

 private:
  std::string method_;
  const Common& common_;
};

}  // namespace torchsmash::cli
