// Counts of what a model holds and does. A draft shows a frozen module's constants as parameters.
#include <ATen/ATen.h>

#include "torchsmash/evaluation/bench.h"
#include "torchsmash/evaluation/mac_counter.h"
#include "torchsmash/evaluation/metric_table.h"
#include "torchsmash/evaluation/running_mean.h"
#include "torchsmash/fail.h"
#include "torchsmash/model/draft.h"
#include "torchsmash/model/layers.h"
#include "torchsmash/weights/virtual_weight.h"

namespace torchsmash {
namespace {

using nlohmann::json;

void refuse_opaque_weights(const Model& model) {
  if (!model.is_script()) return;
  for (const auto& attribute : model.script().named_attributes()) {
    if (attribute.value.isCustomClass() &&
        attribute.value.type()->str().find("quantized") != std::string::npos)
      fail("'{}' holds weights that PyTorch has quantized, which cannot be counted",
           attribute.name);
  }
}

std::vector<at::Tensor> parameters_of(const Model& model) {
  refuse_opaque_weights(model);
  std::vector<at::Tensor> parameters;
  const Draft draft(model);
  for (const ModuleTensor& entry : tensors_of(draft.model())) {
    if (entry.is_parameter) parameters.push_back(entry.tensor());
  }
  return parameters;
}

MetricResult total_params(Bench& bench, size_t index, const json& /*options*/) {
  int64_t count = 0;
  for (const at::Tensor& parameter : parameters_of(bench.model(index))) count += parameter.numel();
  return {.value = static_cast<double>(count),
          .protocol = {{"counted", "parameters, tied ones once"}}};
}

MetricResult sparsity(Bench& bench, size_t index, const json& /*options*/) {
  const at::NoGradGuard no_grad;
  int64_t elements = 0;
  int64_t kept = 0;
  for (const at::Tensor& parameter : parameters_of(bench.model(index))) {
    if (parameter.dim() < 2 || !parameter.is_floating_point()) continue;
    elements += parameter.numel();
    kept += dense(parameter).to_dense().count_nonzero().item<int64_t>();
  }
  if (elements == 0) fail("the model has no weight with two or more axes");
  return {
      .value = static_cast<double>(elements - kept) / static_cast<double>(elements),
      .protocol = {{"counted", "exact zeros, from pruning or rounding"}, {"elements", elements}}};
}

MetricResult total_macs(Bench& bench, size_t index, const json& /*options*/) {
  refuse_opaque_weights(bench.model(index));
  const Draft draft(bench.model(index));  // It is not optimized, so that no op is fused away.
  const InferenceScope scope(draft.model());
  const TimedWork work = forward_work(draft.model(), scope, bench.data());
  MetricResult result{
      .value = static_cast<double>(count_macs(work.run)) / static_cast<double>(work.items),
      .protocol = work.protocol};
  result.protocol["per"] = "sample";
  return result;
}

}  // namespace

MetricEntries size_metrics() {
  return {{{.name = "total_params", .unit = "params", .needs_data = false},
           "elements of all parameters",
           {},
           maker<BenchMetric>(total_params)},
          {{"total_macs", "MACs"},
           "multiply-accumulates for a sample of the first batch",
           {},
           maker<BenchMetric>(total_macs)},
          {{"sparsity", "fraction", true, false},
           "share of zeros in weights with two or more axes",
           {},
           maker<BenchMetric>(sparsity)}};
}

}  // namespace torchsmash
