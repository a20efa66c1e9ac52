#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <list>
#include <mutex>
#include <vector>

#include "torchsmash/runtime/module_tensors.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// Runs a model by replaying a CUDA graph, of which it keeps one for each of the last few shapes.
class CudaGraphs {
 public:
  using Call = std::function<c10::IValue(std::vector<at::Tensor>&)>;

  /// The graphs are captured anew when one of `weights` has been moved, masked or packed.
  /// `may_wait` is false only for a call that is known to read no tensor's values on the CPU.
  CudaGraphs(Call call, const std::vector<ModuleTensor>& weights, bool may_wait = true);

  /// The result is a copy, and has no gradients.
  c10::IValue run(const std::vector<at::Tensor>& inputs);

 private:
  struct Graph {
    std::vector<at::Tensor> inputs;
    c10::IValue output;
    std::function<void()> replay;
  };

  struct Place {
    const void* values = nullptr;
    const void* mask = nullptr;
    std::shared_ptr<const PackedWeight> packed;

    bool operator==(const Place&) const = default;
  };

  void forget_if_weights_moved();
  Graph& graph_for(const std::vector<at::Tensor>& inputs);

  Call call_;
  bool may_wait_;
  std::vector<std::pair<at::Tensor, Place>> weights_;
  std::list<Graph> graphs_;  ///< The most recently used comes first.
  std::mutex mutex_;
};

}  // namespace torchsmash
