// Counts of parameters, zeros and MACs. A `WorkingCopy` exposes a frozen module's constants as
// parameters.
#include <ATen/ATen.h>

#include "torchsmash/analysis/mac_counter.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/evaluation/metric_table.h"
#include "torchsmash/evaluation/timing_session.h"
#include "torchsmash/model/layers.h"
#include "torchsmash/model/working_copy.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {
namespace {

using nlohmann::json;

void refuse_opaque_weights(const Model& model) {
  if (const std::string name = model.backend().opaque_weight(); !name.empty())
    fail("'{}' holds weights that PyTorch has quantized, which cannot be counted", name);
}

std::vector<at::Tensor> parameters_of(const Model& model) {
  refuse_opaque_weights(model);
  std::vector<at::Tensor> parameters;
  const WorkingCopy working(model);
  for (const ModuleTensor& entry : tensors_of(working.model())) {
    if (entry.is_parameter) parameters.push_back(entry.tensor());
  }
  return parameters;
}

MetricResult total_params(TimingSession& session, size_t index, const json& /*options*/) {
  int64_t count = 0;
  for (const at::Tensor& parameter : parameters_of(session.model(index)))
    count += parameter.numel();
  return {.value = static_cast<double>(count),
          .protocol = {{"counted", "parameters, tied ones once"}}};
}

MetricResult sparsity(TimingSession& session, size_t index, const json& /*options*/) {
  const at::NoGradGuard no_grad;
  int64_t elements = 0;
  int64_t kept = 0;
  for (const at::Tensor& parameter : parameters_of(session.model(index))) {
    if (parameter.dim() < 2 || !parameter.is_floating_point()) continue;
    elements += parameter.numel();
    kept += dense(parameter).to_dense().count_nonzero().item<int64_t>();
  }
  if (elements == 0) fail("the model has no weight with two or more axes");
  return {
      .value = static_cast<double>(elements - kept) / static_cast<double>(elements),
      .protocol = {{"counted", "exact zeros, from pruning or rounding"}, {"elements", elements}}};
}

MetricResult total_macs(TimingSession& session, size_t index, const json& /*options*/) {
  refuse_opaque_weights(session.model(index));
  // A working copy is not optimized, so no op is fused away.
  const WorkingCopy working(session.model(index));
  const InferenceScope scope(working.model());
  const TimedWork work = forward_work(working.model(), scope, session.data());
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
           maker<SessionMetric>(total_params)},
          {{"total_macs", "MACs"},
           "multiply-accumulates for a sample of the first batch",
           {},
           maker<SessionMetric>(total_macs)},
          {{"sparsity", "fraction", true, false},
           "share of zeros in weights with two or more axes",
           {},
           maker<SessionMetric>(sparsity)}};
}

}  // namespace torchsmash
