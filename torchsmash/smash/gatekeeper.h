#pragma once

#include "torchsmash/evaluation/agent.h"
#include "torchsmash/mixed_precision/request.h"
#include "torchsmash/smash/staged.h"

namespace torchsmash {

/// Tells whether weights keep a metric within its allowed loss.
class Gatekeeper {
 public:
  Gatekeeper(const Model& model, const QualityGate& gate, const DataModule& data);

  /// For `SearchReport::quality`. Null if the model no longer runs, or gives NaN.
  nlohmann::json score(const Staged& staged);

  bool passes(const nlohmann::json& quality) const;

 private:
  const Model& model_;
  std::vector<at::Tensor> inputs_;
  EvaluationAgent agent_;
  MetricResult original_;
  double allowed_ = 0;
};

/// A score that is not null, in words.
std::string quality_text(const nlohmann::json& quality);

}  // namespace torchsmash
