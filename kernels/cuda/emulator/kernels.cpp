#include "kernels/cuda/all-inl.h"

namespace torchsmash::kernels::cuda {

const Kernels& model_kernels() { return kKernels; }

}  // namespace torchsmash::kernels::cuda
