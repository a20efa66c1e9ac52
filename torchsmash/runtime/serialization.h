#pragma once

#include <torch/nn/module.h>

#include <concepts>
#include <cstddef>
#include <filesystem>
#include <span>

#include "torchsmash/base/attachments.h"

namespace torchsmash {

/// Writes all parameters and buffers as one safetensors file: packed weights as they are, tied
/// ones once, and any others without their zeros if that is smaller. Masked values count as zeros.
/// An existing file is replaced only on success.
void save(const torch::nn::Module& module, const std::filesystem::path& path,
          const Attachments& attachments = {});

/// Gives `module` the values in a file from `save`, a plain safetensors checkpoint or a state dict,
/// and returns the file's attachments. Names and shapes must match; floats take the module's types.
/// A file whose channels `structured` pruned resizes the module. A mask stays on a weight that the
/// file neither packs nor resizes. On any error the module is as it was.
Attachments load(torch::nn::Module& module, const std::filesystem::path& path);

/// The same from a file's bytes, which are not needed afterwards.
Attachments load(torch::nn::Module& module, std::span<const std::byte> bytes);

/// Both take a `shared_ptr` or a module holder too.
template <typename Pointer>
  requires std::derived_from<std::remove_cvref_t<decltype(*std::declval<Pointer>())>,
                             torch::nn::Module>
void save(const Pointer& module, const std::filesystem::path& path,
          const Attachments& attachments = {}) {
  torchsmash::save(*module, path, attachments);
}

template <typename Pointer, typename File>
  requires std::derived_from<std::remove_cvref_t<decltype(*std::declval<Pointer>())>,
                             torch::nn::Module>
// NOLINTNEXTLINE(performance-unnecessary-value-param): a const holder has a const module.
Attachments load(Pointer module, const File& file) {
  return torchsmash::load(*module, file);
}

/// Makes every packed weight an ordinary tensor again. Gradients stay off for them.
void unpack(torch::nn::Module& module);

/// While one lives, this thread's random fills (`uniform_`, `normal_`, `rand`, `randn`) do nothing.
/// A module that is built meanwhile touches no memory for its weights, and holds garbage until
/// `load` fills it.
class SkipInitialization {
 public:
  SkipInitialization();
  SkipInitialization(const SkipInitialization&) = delete;
  SkipInitialization& operator=(const SkipInitialization&) = delete;
  ~SkipInitialization();

 private:
  bool was_skipping_;
};

/// `std::make_shared<M>(args...)` under `SkipInitialization`.
template <typename M, typename... Args>
std::shared_ptr<M> make_uninitialized(Args&&... args) {
  const SkipInitialization skip;
  return std::make_shared<M>(std::forward<Args>(args)...);
}

}  // namespace torchsmash
