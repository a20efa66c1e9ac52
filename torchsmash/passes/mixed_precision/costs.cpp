#include "torchsmash/passes/mixed_precision/costs.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/stopwatch.h"
#include "torchsmash/config/report_text.h"
#include "torchsmash/evaluation/timing.h"
#include "torchsmash/evaluation/timing_session.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {
namespace {

const PackedWeight* packed_of(const PendingModel& pending, size_t layer) {
  if (pending.packed[layer] != nullptr) return pending.packed[layer].get();
  const Source* source = source_of(pending.layers[layer].tensor());
  return source == nullptr ? nullptr : source->packed.get();
}

int own_bits(const Layer& layer) { return 8 * static_cast<int>(layer.tensor().element_size()); }

double time_use(const Layer& layer, const LayerUse& use) {
  const at::Tensor& weight = layer.tensor();
  const at::Tensor x = at::linspace(-1, 1, c10::multiply_integers(use.input_shape))
                           .view(use.input_shape)
                           .to(weight.device(), weight.scalar_type());
  const auto run = [&] {
    if (const auto& g = use.geometry) {
      at::convolution(x, weight, {}, g->stride, g->padding, g->dilation, g->transposed,
                      std::vector<int64_t>(g->stride.size()), g->groups);
    } else {
      const at::Tensor rows = layer.usage.output_axis == 0 ? weight : weight.t();
      if (rows.size(1) == x.size(-1))
        at::linear(x, rows.size(0) == use.outputs ? rows : rows.slice(0, 0, use.outputs));
    }
    wait_for(x);
  };
  return median_milliseconds(run, 20);
}

}  // namespace

int usual_input_bits(const PendingModel& pending, size_t layer) {
  const PackedWeight* packed = packed_of(pending, layer);
  const bool is_dynamic_int8 = packed != nullptr && packed->quantizes_inputs() &&
                               pending.report.weights[layer].kernel != kDenseKernel;
  return is_dynamic_int8 ? 8 : own_bits(pending.layers[layer]);
}

Cost cost_of(const PendingModel& pending, size_t layer, const CallTrace& trace) {
  const WeightReport& weight = pending.report.weights[layer];
  const PackedWeight* packed = packed_of(pending, layer);
  const int static_bits = packed == nullptr ? 0 : packed->transform().range.bits;
  const int weight_bits = packed == nullptr ? own_bits(pending.layers[layer]) : packed->bits();
  return {.bytes = static_cast<double>(weight.bytes),
          .bops = trace.macs[layer] * (1 - weight.sparsity()) * weight_bits *
                  (static_bits != 0 ? static_bits : usual_input_bits(pending, layer)),
          .input_bits = static_bits};
}

Problem problem_of(const PendingModel& pending, const CallTrace& trace) {
  constexpr double kFloatBits = 32;
  Problem problem{.activations = trace.activations};
  problem.is_searched.resize(pending.layers.size());
  double other_macs = trace.all_macs;
  for (size_t i = 0; i < pending.layers.size(); ++i) {
    problem.names.push_back(pending.layers[i].name());
    problem.layers.push_back({cost_of(pending, i, trace)});
    other_macs -= trace.macs[i];
  }
  problem.rest.bops = std::max(0.0, other_macs) * kFloatBits * kFloatBits;
  return problem;
}

double median_milliseconds(const std::function<void()>& run, double budget_milliseconds) {
  for (int i = 0; i < 2; ++i) run();
  std::vector<double> times;
  for (const Stopwatch all;
       times.size() < 5 || (all.milliseconds() < budget_milliseconds && times.size() < 200);) {
    const Stopwatch one;
    run();
    times.push_back(one.milliseconds());
  }
  return quantile(times, 0.5);
}

double KernelTimes::milliseconds(const Layer& layer, const std::vector<LayerUse>& uses,
                                 const std::shared_ptr<const PackedWeight>& packed,
                                 const std::string& format) {
  std::optional<TrialContents> trial;
  if (packed != nullptr) trial.emplace(layer.tensor(), packed);
  double sum = 0;
  for (const LayerUse& use : uses) {
    const ConvolutionGeometry g = use.geometry.value_or(ConvolutionGeometry());
    const std::string key = fmt::format("{} {} {} {} {} {} {} {} {} {}", format,
                                        packed != nullptr && packed->quantizes_inputs(),
                                        layer.tensor().sizes().vec(), use.input_shape, use.outputs,
                                        g.stride, g.padding, g.dilation, g.groups, g.transposed);
    if (!cache_.contains(key)) cache_[key] = time_use(layer, use);
    sum += cache_[key];
  }
  return sum;
}

}  // namespace torchsmash
