#include "torchsmash/weights/packed/shared_input.h"

#include <utility>

#include "torchsmash/device/cuda_launch.h"

namespace torchsmash {

thread_local SharedInput* SharedInput::current_ = nullptr;

SharedInput::SharedInput(at::Tensor x) : outer_(std::exchange(current_, this)), x_(std::move(x)) {}

SharedInput::~SharedInput() { current_ = outer_; }

at::Tensor SharedInput::transformed(const InputTransform& transform, const at::Tensor& x) {
  const bool is_shared = current_ != nullptr && current_->x_.is_same(x);
  if (is_shared && current_->content_ == transform.content) return current_->result_;
  const at::ScalarType type = x.scalar_type();
  at::Tensor result = transform.apply(x.to(kernel_type(type)).contiguous()).to(type);
  if (is_shared) {
    current_->content_ = transform.content;
    current_->result_ = result;
  }
  return result;
}

}  // namespace torchsmash
