// A tensor whose channels were pruned remembers the shape that its module was built with. Its file
// records that shape too, so loading may resize a newly built module, while any other shape
// mismatch remains an error.
#pragma once

#include <ATen/core/Tensor.h>

#include <torch/nn/module.h>
#include <vector>

namespace torchsmash {

/// Records the tensor's shape. Call it before the shape changes.
void remember_shape(const at::Tensor& tensor);

/// The first shape that was remembered, or else the present one.
std::vector<int64_t> built_shape(const at::Tensor& tensor);

/// Like `set_values`. A new shape also drops the gradient.
void replace_values(const at::Tensor& tensor, const at::Tensor& values);

/// A depthwise convolution has a group for each channel. If `module` is one, this makes its options
/// say as many as its weight now has.
void follow_depthwise_width(const torch::nn::Module& module);

}  // namespace torchsmash
