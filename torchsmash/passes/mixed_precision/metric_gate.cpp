#include "torchsmash/passes/mixed_precision/metric_gate.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/model/scoped_float32.h"

namespace torchsmash {

MetricGate::MetricGate(const Model& model, const QualityGate& gate, const DataModule& data)
    : model_(model), inputs_(data.batch(0).inputs), agent_(Task(gate.metric, data)) {
  const ScopedFloat32 as_float32(model_, inputs_);
  Evaluation first = agent_.evaluate(model_);
  if (first.metrics.empty()) first = agent_.evaluate(model_);  // A pairwise metric, against itself.
  if (first.metrics.size() != 1) fail("max_drop takes one metric, not {:?}", gate.metric);
  original_ = first.metrics[0];
  if (std::isinf(original_.value))
    fail("the original's {} is infinite, so max_drop cannot use it", original_.name);
  if (gate.is_relative && original_.value == 0)
    fail("the original's {0} is 0, so give max_drop as a plain amount, as in {0}=0.05",
         original_.name);
  allowed_ = gate.is_relative ? gate.drop * std::abs(original_.value) : gate.drop;
}

nlohmann::json MetricGate::score(const PendingModel& pending) {
  const ScopedFloat32 as_float32(model_, inputs_);
  const ScopedWeights scoped_weights(pending);
  try {
    const MetricResult result = agent_.evaluate(model_).metrics.at(0);
    const double drop = (original_.higher_is_better ? 1 : -1) * (original_.value - result.value);
    return {{"metric", result.name},
            {"original", original_.value},
            {"value", result.value},
            {"drop", drop},
            {"allowed", allowed_},
            {"stderr", result.standard_error ? nlohmann::json(*result.standard_error) : nullptr}};
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kBadInput) throw;
    return nullptr;
  }
}

bool MetricGate::passes(const nlohmann::json& quality) const {
  return !quality.is_null() && quality["drop"].get<double>() <= allowed_ + 1e-12;
}

}  // namespace torchsmash
