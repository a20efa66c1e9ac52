#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace torchsmash {

/// Does what `at::parallel_for` does, but inside LibTorch. That function is inline, and would bring
/// our compiler's OpenMP runtime into a process that has LibTorch's already.
void parallel_for(int64_t begin, int64_t end, int64_t grain,
                  c10::function_ref<void(int64_t, int64_t)> visit);

}  // namespace torchsmash
