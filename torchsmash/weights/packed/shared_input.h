#pragma once

#include <ATen/core/Tensor.h>

#include "torchsmash/weights/format/input_transform.h"

namespace torchsmash {

/// A thread's promise that `x` does not change while this lives. Layers on a GPU that take `x` one
/// after the other, and have equal transforms, then share one result. Nothing else could tell, as a
/// tensor in inference mode has no version.
class SharedInput {
 public:
  explicit SharedInput(at::Tensor x);
  SharedInput(const SharedInput&) = delete;
  SharedInput& operator=(const SharedInput&) = delete;
  ~SharedInput();

  /// `transform.apply(x)` in the type of `x`, which is on a GPU.
  static at::Tensor transformed(const InputTransform& transform, const at::Tensor& x);

 private:
  static thread_local SharedInput* current_;

  SharedInput* outer_;
  at::Tensor x_;
  std::string content_;  ///< Identifies the transform that made `result_`.
  at::Tensor result_;
};

}  // namespace torchsmash
