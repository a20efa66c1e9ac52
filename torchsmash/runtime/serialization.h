#pragma once

#include <torch/nn/module.h>

#include <concepts>
#include <cstddef>
#include <filesystem>
#include <span>

#include "torchsmash/base/attachments.h"

namespace torchsmash {

/// Writes all parameters and buffers as one safetensors file. Packed weights stay compressed, tied
/// ones are stored once, and any other tensor gets a sparse encoding if that is smaller. Masked
/// values count as zeros. An existing file is replaced only on success.
void save(const torch::nn::Module& module, const std::filesystem::path& path,
          const Attachments& attachments = {});

/// Loads a file from `save`, a plain safetensors checkpoint or a state dict into `module`, and
/// returns the file's attachments. Names and shapes must match, and floats are converted to the
/// module's types. A file whose channels `structured` pruned resizes the module. A weight keeps its
/// mask unless the file packs or resizes it. On any error the module is unchanged.
Attachments load(torch::nn::Module& module, const std::filesystem::path& path);

/// Loads from a file's bytes in memory, which are not needed afterwards.
Attachments load(torch::nn::Module& module, std::span<const std::byte> bytes);

/// `save` and `load` also accept a `shared_ptr` or a module holder.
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

/// Dequantizes every packed weight into an ordinary tensor. Gradients stay off for them.
void unpack(torch::nn::Module& module);

/// Skips weight initialization: within its scope, this thread's random fills (`uniform_`,
/// `normal_`, `rand`, `randn`) do nothing. A module that is built meanwhile touches no memory for
/// its weights, and holds garbage until `load` fills it.
class SkipInitialization {
 public:
  SkipInitialization();
  SkipInitialization(const SkipInitialization&) = delete;
  SkipInitialization& operator=(const SkipInitialization&) = delete;
  ~SkipInitialization();

 private:
  bool was_skipping_;
};

/// Calls `std::make_shared<M>(args...)` under `SkipInitialization`.
template <typename M, typename... Args>
std::shared_ptr<M> make_uninitialized(Args&&... args) {
  const SkipInitialization skip;
  return std::make_shared<M>(std::forward<Args>(args)...);
}

}  // namespace torchsmash
