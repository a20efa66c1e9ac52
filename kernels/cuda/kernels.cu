#include "kernels/cuda/all-inl.h"

namespace torchsmash::kernels::cuda {

const Kernels& gpu_kernels() { return kKernels; }

}  // namespace torchsmash::kernels::cuda
