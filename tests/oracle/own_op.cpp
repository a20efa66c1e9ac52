// An op from outside PyTorch, such as a user's model may call.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

TORCH_LIBRARY(own, library) {
  library.def("twice", [](const at::Tensor& x) { return x.mul(2); });
}
