// A GPU for tests, on which the kernels' own source runs with a fiber for each thread. It is
// written from the PTX specification, and knows nothing of our layouts.
//
// What is undefined on a GPU throws `Fault` here: illegal metadata, an access that is misaligned or
// out of range, a lane that misses a warp's instruction, a race on shared memory, and a read of
// shared memory that nothing has written or that an asynchronous copy has yet to reach, a missing
// fence, and a use of global memory before an early kernel has waited.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace torchsmash::kernels::cuda::emulator {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The device's memory, full of NaN. Its addresses mean nothing to the CPU, as on a GPU.
void* allocate(size_t bytes);
void release(void* address);

/// The host's view of some of that memory. Throws unless it lies within one allocation.
std::byte* on_host(const void* address, size_t bytes);

/// Makes each thread pass its barrier of this number, from zero, as if it were not there; -1 for
/// none. Tests show with it that a missing barrier is noticed.
void skip_barrier(int number);

/// How many barriers a thread of the last block met.
int barriers_met();

}  // namespace torchsmash::kernels::cuda::emulator
