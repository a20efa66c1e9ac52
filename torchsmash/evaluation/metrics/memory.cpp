#include <ATen/ATen.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/csrc/autograd/autograd.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/evaluation/metric_table.h"
#include "torchsmash/evaluation/resident_memory.h"
#include "torchsmash/evaluation/running_mean.h"
#include "torchsmash/evaluation/timing_session.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/layers.h"
#include "torchsmash/model/working_copy.h"

namespace torchsmash {
namespace {

using nlohmann::json;

constexpr double kMegabyte = 1e6;

int64_t device_growth(at::Device device, const std::function<void()>& work) {
  c10::DeviceAllocator* allocator = c10::getDeviceAllocator(device.type());
  const auto allocated = [&] {
    return allocator->getDeviceStats(device.index()).allocated_bytes[0];
  };
  allocator->resetPeakStats(device.index());
  const int64_t before = allocated().current;
  work();
  return allocated().peak - before;
}

/// Measures the model's tensors plus the peak memory that `work` adds on their device.
MetricResult memory_of(const Model& model, const DataModule& data,
                       const std::function<void(const Batch&)>& work) {
  constexpr int kRuns = 3;
  const WorkingCopy working(model);
  const std::vector<ModuleTensor> tensors = tensors_of(working.model());
  const int64_t held = resident_bytes(tensors);
  const Batch first = data.batch(0);
  const at::Device device =
      tensors.empty() ? first.inputs[0].device() : tensors[0].tensor().device();
  // A warm-up keeps one-time library allocations from counting against the first model.
  work(first);
  std::vector<double> totals;
  for (int i = 0; i < kRuns; ++i) {
    const auto run = [&, batch = data.batch(0)] { work(batch); };
    const int64_t growth = device.is_cpu() ? resident_growth(run) : device_growth(device, run);
    totals.push_back(static_cast<double>(held + growth) / kMegabyte);
  }
  MetricResult result = mean_of(totals);
  result.protocol = {{"method", "tensors, and the peak growth in a call"},
                     {"tensor_bytes", held},
                     {"device", device.str()},
                     {"runs", kRuns},
                     {"input_shape", first.inputs[0].sizes().vec()}};
  return result;
}

MetricResult inference_memory(TimingSession& session, size_t index, const json& /*options*/) {
  const InferenceScope scope(session.model(index));
  return memory_of(session.model(index), session.data(), [&](const Batch& batch) {
    run_with_cache(session.model(index), scope, batch.inputs);
  });
}

MetricResult training_memory(TimingSession& session, size_t index, const json& /*options*/) {
  const Model& model = session.model(index);
  std::vector<at::Tensor> trainable;
  for (const ModuleTensor& entry : tensors_of(model)) {
    if (entry.tensor().requires_grad()) trainable.push_back(entry.tensor());
  }
  if (trainable.empty()) fail("no parameter takes a gradient, so there is nothing to train");
  const InferenceScope scope(model);  // The scope undoes all that training mode changes.
  model.backend().train();
  MetricResult result = memory_of(model, session.data(), [&](const Batch& batch) {
    const at::AutoGradMode with_gradients(true);
    const at::Tensor output = select_output(model, scope.run(batch.inputs));
    if (!output.requires_grad()) fail("no gradient reaches a parameter from the output");
    // Unlike `backward`, this leaves the parameters' own gradients alone.
    torch::autograd::grad({output.sum()}, trainable, {}, std::nullopt, false,
                          /*allow_unused=*/true);
  });
  result.protocol["method"] = "tensors, and the peak growth in a forward and a backward pass";
  return result;
}

MetricResult disk_memory(TimingSession& session, size_t index, const json& /*options*/) {
  const int64_t bytes = session.model(index).disk_bytes();
  return {.value = static_cast<double>(bytes) / kMegabyte, .protocol = {{"bytes", bytes}}};
}

}  // namespace

MetricEntries memory_metrics() {
  return {{{.name = "disk_memory", .unit = "MB", .needs_data = false},
           "size of the model's files, in millions of bytes",
           {},
           maker<SessionMetric>(disk_memory)},
          {{"inference_memory", "MB"},
           "peak memory for a call on the first batch",
           {},
           maker<SessionMetric>(inference_memory)},
          {{"training_memory", "MB"},
           "peak memory for a forward and a backward pass",
           {},
           maker<SessionMetric>(training_memory)}};
}

}  // namespace torchsmash
