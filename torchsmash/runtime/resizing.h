// A tensor that lost channels remembers the shape that its module built. Its file says so too, and
// so may resize a module that is built afresh, while any other shape remains an error.
#pragma once

#include <ATen/core/Tensor.h>

#include <torch/nn/module.h>
#include <vector>

namespace torchsmash {

/// To be called before the tensor's shape changes.
void remember_shape(const at::Tensor& tensor);

/// The first shape that was remembered, or else the present one.
std::vector<int64_t> built_shape(const at::Tensor& tensor);

/// Like `set_values`. A new shape also drops the gradient.
void replace_values(const at::Tensor& tensor, const at::Tensor& values);

/// A depthwise convolution has a group for each channel. If `module` is one, this makes its options
/// say as many as its weight now has.
void follow_depthwise_width(const torch::nn::Module& module);

}  // namespace torchsmash
