#include "torchsmash/torchscript/rewrites.h"

#include <torch/csrc/jit/passes/freeze_module.h>
#include <torch/csrc/jit/passes/frozen_graph_optimizations.h>

#include <map>

#include "torchsmash/base/fail.h"
#include "torchsmash/torchscript/slots.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {

jit::Module freeze_graphs(const jit::Module& copy) {
  if (has_hooks(copy))
    fail("compile would drop the model's forward hooks, since freezing keeps none");
  set_eval_mode(copy);
  std::vector<std::string> preserved;
  for (const jit::Method& method : copy.get_methods()) preserved.push_back(method.name());

  // Packed and masked weights stay attributes. Stand-ins keep them from the passes altogether.
  std::map<const c10::TensorImpl*, at::Tensor> hidden;
  std::vector<at::Tensor> stand_ins;
  for (const Slot& slot : slots_of(copy)) {
    if (payload_of(slot.tensor) == nullptr) continue;
    const at::Tensor& stand_in = stand_ins.emplace_back(at::zeros({1}));
    hidden[stand_in.unsafeGetTensorImpl()] = slot.tensor;
    slot.set(stand_in);
    preserved.push_back(slot.index ? slot.name.substr(0, slot.name.rfind('.')) : slot.name);
  }
  const jit::Module frozen = jit::freeze_module(copy, preserved);
  for (const jit::Method& method : frozen.get_methods()) {
    std::shared_ptr<jit::Graph> graph = method.graph();
    jit::OptimizeFrozenGraph(graph);
    keep_channels_last(graph);
  }
  for (const Slot& slot : slots_of(frozen)) {
    const auto found = hidden.find(slot.tensor.unsafeGetTensorImpl());
    if (found != hidden.end()) slot.set(found->second);
  }
  return frozen;
}

}  // namespace torchsmash
