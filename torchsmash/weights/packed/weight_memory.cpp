#include "torchsmash/weights/packed/weight_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <new>

namespace torchsmash {
namespace {

constexpr size_t kSmallBytes = size_t{32} << 10U;
constexpr size_t kHugePage = size_t{2} << 20U;
constexpr size_t kSlabBytes = size_t{64} << 20U;
constexpr std::align_val_t kAlignment{64};

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

/// Address space that is handed out once, front to back. Only what is written takes memory.
std::shared_ptr<std::byte> map_slab(size_t bytes) {
  const size_t mapped = bytes + kHugePage;
  void* const mapping =
      ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  const auto address = reinterpret_cast<uintptr_t>(mapping);
  auto* const start = static_cast<std::byte*>(mapping) + (round_up(address, kHugePage) - address);
#ifdef MADV_HUGEPAGE
  ::madvise(start, bytes, MADV_HUGEPAGE);  // Advice: without it the weight is only slower.
#endif
  return {start, [mapping, mapped](std::byte*) { ::munmap(mapping, mapped); }};
}

}  // namespace

std::shared_ptr<std::byte> allocate_weight(size_t bytes) {
  if (bytes < kSmallBytes) {
    void* memory = std::memset(::operator new(bytes, kAlignment), 0, bytes);
    return {static_cast<std::byte*>(memory),
            [](std::byte* p) { ::operator delete(p, kAlignment); }};
  }
  bytes = round_up(bytes, ::sysconf(_SC_PAGESIZE));
  static std::mutex mutex;
  static std::weak_ptr<std::byte> current;
  static size_t used = 0;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<std::byte> slab = current.lock();
  if (slab == nullptr || used + bytes > kSlabBytes) {
    current = slab = map_slab(std::max(bytes, kSlabBytes));
    used = 0;
  }
  std::byte* const start = slab.get() + used;
  used += bytes;
  // The pages go back at once, although other weights may keep the slab for long.
  return {start, [slab, bytes](std::byte* p) { ::madvise(p, bytes, MADV_DONTNEED); }};
}

}  // namespace torchsmash
