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
constexpr size_t kSpareBytes = size_t{8} << 20U;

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

thread_local const Workspace* current_workspace = nullptr;

}  // namespace

struct Workspace::Blocks {
  struct Block {
    c10::DataPtr memory;
    size_t bytes = 0;
    int64_t last_filled = 0;  ///< The last call in which a tensor took at least half of it.
  };

  std::mutex mutex;
  std::list<Block> spare;  ///< The latest first, as it may still be in a cache.
  int64_t calls = 0;
};

/// A block that a tensor uses. It does not keep its workspace alive.
struct Workspace::Lease {
  std::weak_ptr<Blocks> home;
  std::list<Blocks::Block> block;

  static void end(void* context) {
    const std::unique_ptr<Lease> lease(static_cast<Lease*>(context));
    if (const std::shared_ptr<Blocks> blocks = lease->home.lock()) {
      const std::scoped_lock lock(blocks->mutex);
      blocks->spare.splice(blocks->spare.begin(), lease->block);
    }
  }
};

Workspace::Workspace() : blocks_(std::make_shared<Blocks>()) {}

Workspace::Call::Call(const Workspace& workspace)
    : outer_(std::exchange(current_workspace, &workspace)) {
  constexpr int64_t kIdleCalls = 16;
  Blocks& blocks = *workspace.blocks_;
  const std::scoped_lock lock(blocks.mutex);
  ++blocks.calls;
  blocks.spare.remove_if(
      [&](const Blocks::Block& one) { return blocks.calls - one.last_filled > kIdleCalls; });
}

Workspace::Call::Call(std::nullopt_t /*none*/)
    : outer_(std::exchange(current_workspace, nullptr)) {}

Workspace::Call::~Call() { current_workspace = outer_; }

c10::DataPtr Workspace::take(size_t bytes) const {
  auto lease = std::make_unique<Lease>(Lease{blocks_, {}});
  const std::scoped_lock lock(blocks_->mutex);
  std::list<Blocks::Block>& spare = blocks_->spare;
  // If none fits, the largest is replaced, so that there are never more blocks than live tensors.
  const auto best = std::ranges::min_element(spare, {}, [&](const Blocks::Block& one) {
    return one.bytes >= bytes ? std::pair(false, one.bytes) : std::pair(true, bytes - one.bytes);
  });
  if (best != spare.end()) lease->block.splice(lease->block.end(), spare, best);
  if (lease->block.empty() || lease->block.front().bytes < bytes) {
    lease->block.clear();
    lease->block.push_back({c10::GetCPUAllocator()->allocate(bytes), bytes});
  }
  Blocks::Block& block = lease->block.front();
  if (2 * bytes >= block.bytes) block.last_filled = blocks_->calls;
  return {block.memory.get(), lease.release(), &Lease::end, at::kCPU};
}

void Workspace::detach(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage()) return;
  const c10::Storage& storage = tensor.storage();
  const Lease* const lease = storage.data_ptr().cast_context<Lease>(&Lease::end);
  if (lease == nullptr || lease->block.front().bytes == storage.nbytes()) return;
  storage.set_data_ptr_noswap(c10::GetCPUAllocator()->clone(storage.data(), storage.nbytes()));
}

size_t Workspace::spare_bytes() const {
  const std::scoped_lock lock(blocks_->mutex);
  size_t total = 0;
  for (const Blocks::Block& block : blocks_->spare) total += block.bytes;
  return total;
}

at::Tensor empty_output(at::IntArrayRef sizes, at::ScalarType type) {
  constexpr size_t kMinWorkspaceBytes = size_t{32} << 10U;
  const c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  const size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(type));
  if (current_workspace == nullptr || bytes < kMinWorkspaceBytes)
    return at::detail::empty_generic(sizes, &Recycler::instance(), keys, type, std::nullopt);
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, current_workspace->take(bytes),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                               c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

void release_spare_outputs() { Recycler::instance().release(); }

}  // namespace torchsmash
