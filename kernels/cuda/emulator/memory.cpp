#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "kernels/cuda/emulator/emulator.h"

namespace torchsmash::kernels::cuda::emulator {
namespace {

struct Memory {
  std::mutex mutex;
  std::map<uintptr_t, std::vector<std::byte>> allocations;
  uintptr_t next = uintptr_t{1} << 62U;  // No CPU maps it. Addresses are never used again.
};

/// It outlives any static owner of an allocation.
Memory& memory() {
  static auto* const one = new Memory;
  return *one;
}

}  // namespace

void* allocate(size_t bytes) {
  constexpr uintptr_t kGap = 1 << 20;
  const std::scoped_lock lock(memory().mutex);
  const uintptr_t address = memory().next;
  memory().next += (bytes / kGap + 2) * kGap;
  memory().allocations[address].assign(bytes, std::byte{0xFF});
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void release(void* address) {
  const std::scoped_lock lock(memory().mutex);
  memory().allocations.erase(reinterpret_cast<uintptr_t>(address));
}

std::byte* on_host(const void* address, size_t bytes) {
  const auto wanted = reinterpret_cast<uintptr_t>(address);
  const std::scoped_lock lock(memory().mutex);
  if (auto found = memory().allocations.upper_bound(wanted);
      found != memory().allocations.begin()) {
    auto& [start, content] = *--found;
    if (wanted - start + bytes <= content.size()) return content.data() + (wanted - start);
  }
  throw Fault("an access of " + std::to_string(bytes) + " bytes of global memory is out of range");
}

}  // namespace torchsmash::kernels::cuda::emulator
