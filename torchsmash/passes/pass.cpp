#include "torchsmash/passes/pass.h"

#include "torchsmash/config/recipe.h"
#include "torchsmash/pipeline/weight_report.h"

namespace torchsmash {

void PassContext::record(size_t layer, const std::string& algorithm) const {
  WeightReport& weight = pending.report.weights[layer];
  weight.algorithm += weight.algorithm.empty() ? algorithm : '+' + algorithm;
  weight.skipped.clear();
  if (const auto& packed = pending.packed[layer]) {
    describe(packed->unpack(), weight);
    return describe_device(*packed, pending.layers[layer].tensor().scalar_type(), weight);
  }
  weight.shape = pending.values[layer].sizes().vec();
  describe_tensor(model, pending.values[layer], weight);
}

void finish_model(Model& model, const SmashConfig& config, const SmashReport& report) {
  model.use_cuda_graphs(false);
  for (auto& [name, text] : attachments_of(config, report)) model.attach(name, std::move(text));
  for (const PassStep& step : passes_of(config)) {
    if (step.pass().serve != nullptr) step.pass().serve(model, step.options);
  }
}

}  // namespace torchsmash
