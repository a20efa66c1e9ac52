#include "torchsmash/passes/mixed_precision/kernel_times.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/stopwatch.h"
#include "torchsmash/evaluation/timing.h"
#include "torchsmash/evaluation/timing_session.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {
namespace {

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
