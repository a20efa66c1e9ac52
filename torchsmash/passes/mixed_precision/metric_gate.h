#pragma once

#include "torchsmash/evaluation/agent.h"
#include "torchsmash/passes/mixed_precision/request.h"
#include "torchsmash/pipeline/pending_model.h"

namespace torchsmash {

/// Tells whether weights keep a metric within its allowed loss.
class MetricGate {
 public:
  MetricGate(const Model& model, const QualityGate& gate, const DataModule& data);

  /// Evaluates the metric for `SearchReport::quality`. Returns null if the model no longer runs, or
  /// gives NaN.
  nlohmann::json score(const PendingModel& pending);

  bool passes(const nlohmann::json& quality) const;

 private:
  const Model& model_;
  std::vector<at::Tensor> inputs_;
  EvaluationAgent agent_;
  MetricResult original_;
  double allowed_ = 0;
};

}  // namespace torchsmash
