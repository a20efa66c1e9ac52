#include "torchsmash/runtime/resizing.h"

#include <map>
#include <mutex>

#include <torch/nn/modules/conv.h>
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {
namespace {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// An ordinary tensor has no room for a payload. A weak key keeps no values alive.
std::map<WeakTensor, std::vector<int64_t>> built_shapes;
std::mutex built_shapes_mutex;

template <typename Convolution>
void follow_width(torch::nn::Module& module) {
  auto* const layer = module.as<Convolution>();
  if (layer == nullptr || layer->weight.size(1) != 1) return;
  auto& options = layer->options;
  if (options.groups() != options.in_channels() || options.groups() != options.out_channels())
    return;
  const int64_t width = layer->weight.size(0);
  options.groups(width).in_channels(width).out_channels(width);
}

}  // namespace

void follow_depthwise_width(const torch::nn::Module& module) {
  // A tensor knows its owner as const, but whoever resizes it holds a module that is not.
  auto& owner = const_cast<torch::nn::Module&>(module);  // NOLINT(*-const-cast)
  follow_width<torch::nn::Conv1d>(owner);
  follow_width<torch::nn::Conv2d>(owner);
  follow_width<torch::nn::Conv3d>(owner);
}

void remember_shape(const at::Tensor& tensor) {
  const std::scoped_lock lock(built_shapes_mutex);
  std::erase_if(built_shapes, [](const auto& item) { return item.first.expired(); });
  built_shapes.try_emplace(WeakTensor(tensor.getIntrusivePtr()), tensor.sizes().vec());
}

std::vector<int64_t> built_shape(const at::Tensor& tensor) {
  const std::scoped_lock lock(built_shapes_mutex);
  const auto found = built_shapes.find(WeakTensor(tensor.getIntrusivePtr()));
  return found == built_shapes.end() ? tensor.sizes().vec() : found->second;
}

void replace_values(const at::Tensor& tensor, const at::Tensor& values) {
  if (tensor.sizes() != values.sizes()) {
    remember_shape(tensor);
    if (tensor.requires_grad()) tensor.mutable_grad().reset();
  }
  set_values(tensor, values);
}

}  // namespace torchsmash
