#include "torchsmash/evaluation/output_cache.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash {
namespace {

std::span<std::byte> bytes_of(const at::Tensor& contiguous) {
  return {static_cast<std::byte*>(contiguous.data_ptr()), contiguous.nbytes()};
}

}  // namespace

std::filesystem::path OutputCache::folder() const {
  return folder_.empty() ? std::filesystem::temp_directory_path() : folder_;
}

size_t OutputCache::add(const at::Tensor& tensor) {
  Item item{.shape = tensor.sizes().vec(), .options = tensor.options()};
  const at::Tensor values = tensor.detach().cpu().contiguous();
  const int64_t bytes = std::ssize(bytes_of(values));
  bytes_ += bytes;
  if (bytes <= memory_left_) {
    memory_left_ -= bytes;
    item.values = values.clone();  // A model may write its next output into the same tensor.
  } else {
    if (file_ == nullptr) file_ = std::make_unique<ScratchFile>(folder() / "torchsmash-outputs");
    item.offset = file_->append(bytes_of(values));
    disk_bytes_ += bytes;
  }
  items_.push_back(std::move(item));
  return items_.size() - 1;
}

at::Tensor OutputCache::get(size_t number) const {
  const Item& item = items_.at(number);
  if (item.values.defined()) return item.values.to(item.options);
  const at::Tensor values = at::empty(item.shape, item.options.device(at::kCPU));
  file_->read(item.offset, bytes_of(values));
  return values.to(item.options);
}

void OutputCache::check_room(int64_t times) const {
  const int64_t needed = (times - 1) * bytes_ - memory_left_;
  if (needed <= 0) return;
  std::error_code absent;
  const std::filesystem::space_info space = std::filesystem::space(folder(), absent);
  if (!absent && std::cmp_greater(needed, space.available)) {
    fail_system(
        "the reference's outputs need about {} in '{}', which has {} free; use less data, or "
        "another folder",
        format_bytes(needed), folder().string(),
        format_bytes(static_cast<int64_t>(space.available)));
  }
}

}  // namespace torchsmash
