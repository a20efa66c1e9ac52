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
class Slab {
 public:
  explicit Slab(size_t bytes) : mapped_(bytes + kHugePage), left_(bytes) {
    mapping_ = ::mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    const auto address = reinterpret_cast<uintptr_t>(mapping_);
    next_ = static_cast<std::byte*>(mapping_) + (round_up(address, kHugePage) - address);
#ifdef MADV_HUGEPAGE
    ::madvise(next_, bytes, MADV_HUGEPAGE);  // Advice: without it the weight is only slower.
#endif
  }
  Slab(const Slab&) = delete;
  Slab& operator=(const Slab&) = delete;
  ~Slab() { ::munmap(mapping_, mapped_); }

  size_t left() const { return left_; }

  std::byte* take(size_t bytes) {
    left_ -= bytes;
    next_ += bytes;
    return next_ - bytes;
  }

 private:
  size_t mapped_;
  size_t left_;
  void* mapping_;
  std::byte* next_;
};

}  // namespace

std::shared_ptr<std::byte> allocate_weight(size_t bytes) {
  if (bytes < kSmallBytes) {
    void* memory = std::memset(::operator new(bytes, kAlignment), 0, bytes);
    return {static_cast<std::byte*>(memory),
            [](std::byte* p) { ::operator delete(p, kAlignment); }};
  }
  bytes = round_up(bytes, ::sysconf(_SC_PAGESIZE));
  static std::mutex mutex;
  static std::weak_ptr<Slab> current;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Slab> slab = current.lock();
  if (slab == nullptr || slab->left() < bytes) {
    current = slab = std::make_shared<Slab>(std::max(bytes, kSlabBytes));
  }
  // The pages go back at once, although other weights may keep the slab for long.
  return {slab->take(bytes), [slab, bytes](std::byte* p) { ::madvise(p, bytes, MADV_DONTNEED); }};
}

}  // namespace torchsmash
