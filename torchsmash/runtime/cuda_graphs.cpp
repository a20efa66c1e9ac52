#include "torchsmash/runtime/cuda_graphs.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/device/cuda_backend.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {

CudaGraphs::CudaGraphs(Call call, const std::vector<ModuleTensor>& weights, bool may_wait)
    : call_(std::move(call)), may_wait_(may_wait) {
  for (const ModuleTensor& entry : weights) weights_.emplace_back(entry.tensor(), Place());
}

void CudaGraphs::forget_if_weights_moved() {
  for (auto& [tensor, known] : weights_) {
    const Source* source = source_of(tensor);
    Place place = {tensor.has_storage() ? tensor.const_data_ptr() : nullptr};
    if (source != nullptr) place.packed = source->packed;
    if (source != nullptr && source->mask.defined()) place.mask = source->mask.const_data_ptr();
    if (std::exchange(known, place) != place) graphs_.clear();
  }
}

CudaGraphs::Graph& CudaGraphs::graph_for(const std::vector<at::Tensor>& inputs) {
  constexpr size_t kMaxGraphs = 8;
  const auto is_alike = [](const at::Tensor& a, const at::Tensor& b) {
    if (!a.defined() || !b.defined()) return a.defined() == b.defined();
    return a.sizes() == b.sizes() && a.dtype() == b.dtype() && a.device() == b.device();
  };
  const auto found = std::ranges::find_if(graphs_, [&](const Graph& graph) {
    return std::ranges::equal(graph.inputs, inputs, is_alike);
  });
  if (found != graphs_.end()) {
    graphs_.splice(graphs_.begin(), graphs_, found);
    return graphs_.front();
  }
  if (graphs_.size() == kMaxGraphs) graphs_.pop_back();
  std::list<Graph> added(1);
  Graph& graph = added.front();
  for (const at::Tensor& input : inputs)
    graph.inputs.push_back(input.defined() ? input.clone() : input);
  const auto work = [this, &graph] {
    std::vector<at::Tensor> arguments = graph.inputs;
    graph.output = call_(arguments);
  };
  graph.replay = cuda_backend(inputs[0].device()).capture(work, may_wait_);
  graphs_.splice(graphs_.begin(), added);
  return graph;
}

c10::IValue CudaGraphs::run(const std::vector<at::Tensor>& inputs) {
  if (inputs.empty() || !inputs[0].defined() ||
      std::ranges::any_of(inputs, [](const at::Tensor& x) { return x.defined() && !x.is_cuda(); }))
    fail("a CUDA graph needs all of the model's inputs on a GPU");
  const std::scoped_lock lock(mutex_);
  const c10::DeviceGuard guard(inputs[0].device());
  const c10::InferenceMode outside(false);  // A later call may be outside it, and write the inputs.
  const at::NoGradGuard no_grad;
  forget_if_weights_moved();
  const Graph& graph = graph_for(inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined()) graph.inputs[i].copy_(inputs[i]);
  }
  graph.replay();
  return graph.output.deepcopy();
}

}  // namespace torchsmash
