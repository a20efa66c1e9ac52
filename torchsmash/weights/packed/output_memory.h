#pragma once

#include <ATen/core/Tensor.h>

namespace torchsmash {

/// An uninitialized float32 tensor on the CPU, for the result of a layer.
///
/// glibc gives large blocks back to the system as soon as a few are free, and the next layer then
/// pays for new pages: a tenth of a vision transformer's time. So up to 16 MiB of freed results are
/// kept for the next ones of the same size.
at::Tensor empty_output(at::IntArrayRef sizes);

/// Frees the cached blocks.
void release_spare_outputs();

}  // namespace torchsmash
