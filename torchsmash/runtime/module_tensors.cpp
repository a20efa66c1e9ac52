#include "torchsmash/runtime/module_tensors.h"

#include <torch/nn/modules.h>

#include <algorithm>
#include <map>

#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {
namespace {

/// The member called `key`, if `module` is of one of the types.
template <typename... Types>
at::Tensor member_of(const torch::nn::Module& module, const std::string& key) {
  at::Tensor member;
  const auto read = [&](const auto* typed) {
    if (typed == nullptr) return;
    if (key == "weight") member = typed->weight;
    if constexpr (requires { typed->bias; }) {
      if (key == "bias") member = typed->bias;
    }
    if constexpr (requires { typed->running_mean; }) {
      if (key == "running_mean") member = typed->running_mean;
      if (key == "running_var") member = typed->running_var;
    }
  };
  (read(module.as<Types>()), ...);
  return member;
}

/// `head->weight = embedding->weight` changes the member that `forward` reads, but leaves the old
/// tensor registered.
at::Tensor tensor_in_use(const torch::nn::Module& module, const std::string& key,
                         const at::Tensor& registered) {
  using namespace torch::nn;
  const at::Tensor member =
      member_of<Linear, Embedding, EmbeddingBag, Conv1d, Conv2d, Conv3d, ConvTranspose1d,
                ConvTranspose2d, ConvTranspose3d, LayerNorm, GroupNorm, BatchNorm1d, BatchNorm2d,
                BatchNorm3d>(module, key);
  return member.defined() ? member : registered;
}

}  // namespace

TensorIdentity identity_of(const at::Tensor& tensor) {
  const void* values = tensor.unsafeGetTensorImpl();
  const Source* source = source_of(tensor);
  const void* mask = source == nullptr ? nullptr : source->mask.unsafeGetTensorImpl();
  int64_t offset = 0;
  std::vector<int64_t> strides;
  if (is_packed(tensor)) {
    values = source->packed.get();
  } else if (tensor.has_storage()) {
    values = tensor.storage().unsafeGetStorageImpl();
    offset = tensor.storage_offset();
    strides = tensor.strides().vec();
  }
  return std::tuple(values, mask, offset, tensor.sizes().vec(), strides, tensor.scalar_type());
}

void for_each_module(const torch::nn::Module& root, const ModuleVisitor& visit) {
  root.apply([&](const std::string& name, const torch::nn::Module& module) {
    visit(name.empty() ? name : name + '.', module);
  });
}

std::vector<ModuleTensor> tensors_of(const torch::nn::Module& root) {
  std::vector<ModuleTensor> found;
  std::map<TensorIdentity, size_t> index;
  for_each_module(root, [&](const std::string& prefix, const torch::nn::Module& module) {
    const auto add = [&](const std::string& key, const at::Tensor& registered, bool is_parameter) {
      const at::Tensor used = tensor_in_use(module, key, registered);
      const auto [place, is_new] = index.try_emplace(identity_of(used), found.size());
      if (is_new) found.push_back({.owner = &module, .is_parameter = is_parameter});
      ModuleTensor& entry = found[place->second];
      entry.names.push_back(prefix + key);
      for (const at::Tensor& holder : {used, registered}) {
        const auto is_holder = [&](const at::Tensor& known) { return known.is_same(holder); };
        if (holder.sizes() == used.sizes() && std::ranges::none_of(entry.holders, is_holder)) {
          entry.holders.push_back(holder);
        }
      }
    };
    for (const auto& item : module.named_parameters(false)) add(item.key(), item.value(), true);
    for (const auto& item : module.named_buffers(false)) add(item.key(), item.value(), false);
  });
  return found;
}

size_t tensors_on(const c10::Storage& storage) {
  const bool is_wrapped = storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  return storage.use_count() - (is_wrapped ? 1 : 0);
}

int64_t resident_bytes(const at::Tensor& tensor) {
  if (is_packed(tensor)) return source_of(tensor)->packed->resident_bytes();
  return tensor.numel() * tensor.element_size();
}

int64_t resident_bytes(const std::vector<ModuleTensor>& tensors) {
  int64_t bytes = 0;
  for (const ModuleTensor& entry : tensors) bytes += resident_bytes(entry.tensor());
  return bytes;
}

}  // namespace torchsmash
