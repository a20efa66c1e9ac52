#include "torchsmash/weights/packed/output_memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <list>
#include <mutex>

namespace torchsmash {
namespace {

constexpr size_t kMinBytes = size_t{256} << 10U;
constexpr size_t kMaxBytes = size_t{4} << 20U;
constexpr size_t kSpareBytes = size_t{16} << 20U;

class Recycler final : public c10::Allocator {
 public:
  /// Never destroyed, since a tensor may outlive any static object.
  static Recycler& instance() {
    static auto* const recycler = new Recycler;
    return *recycler;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kMinBytes || bytes > kMaxBytes) return c10::GetCPUAllocator()->allocate(bytes);
    std::unique_ptr<Block> block = take(bytes);
    if (block == nullptr)
      block = std::make_unique<Block>(Block{c10::GetCPUAllocator()->allocate(bytes), bytes});
    void* const data = block->memory.get();
    const auto give_back = [](void* context) {
      instance().keep(std::unique_ptr<Block>(static_cast<Block*>(context)));
    };
    return {data, block.release(), give_back, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void release() {
    const std::scoped_lock lock(mutex_);
    spare_.clear();
    spare_bytes_ = 0;
  }

 private:
  struct Block {
    c10::DataPtr memory;
    size_t bytes = 0;
  };

  std::unique_ptr<Block> take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(spare_, bytes, &Block::bytes);
    if (found == spare_.end()) return nullptr;
    std::unique_ptr<Block> block = std::move(*found);
    spare_.erase(found);
    spare_bytes_ -= bytes;
    return block;
  }

  void keep(std::unique_ptr<Block> block) {
    const std::scoped_lock lock(mutex_);
    spare_bytes_ += block->bytes;
    spare_.push_front(std::move(block));
    for (; spare_bytes_ > kSpareBytes; spare_.pop_back()) spare_bytes_ -= spare_.back()->bytes;
  }

  std::mutex mutex_;
  std::list<std::unique_ptr<Block>> spare_;  ///< The latest first, as it may still be in a cache.
  size_t spare_bytes_ = 0;
};

}  // namespace

at::Tensor empty_output(at::IntArrayRef sizes) {
  return at::detail::empty_generic(sizes, &Recycler::instance(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), at::kFloat,
                                   std::nullopt);
}

void release_spare_outputs() { Recycler::instance().release(); }

}  // namespace torchsmash
