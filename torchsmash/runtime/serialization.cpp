#include "torchsmash/runtime/serialization.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include <set>

#include "torchsmash/base/counted_call.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/device/cuda_backend.h"
#include "torchsmash/runtime/module_file.h"
#include "torchsmash/runtime/module_tensors.h"
#include "torchsmash/runtime/resizing.h"
#include "torchsmash/torchscript/torch_archive.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {
namespace {

/// The name under which the file stores the values of `entry`.
std::string stored_name(const ModelFile& file, const ModuleTensor& entry) {
  std::set<std::string> found;
  for (const std::string& name : entry.names) {
    if (file.shapes().contains(name)) found.insert(name);
    if (file.aliases().contains(name)) found.insert(file.aliases().at(name));
  }
  if (found.empty())
    fail("{} has no tensor '{}', which the model needs", file.name(), entry.name());
  if (found.size() > 1) {
    fail("the model ties {}, but {} stores them apart", fmt::join(found, " and "), file.name());
  }
  return *found.begin();
}

void check_fit(const ModelFile& file, const std::string& stored, const ModuleTensor& entry) {
  const at::Tensor& tensor = entry.tensor();
  const Shapes& built = file.resized().contains(stored) ? file.resized() : file.shapes();
  if (tensor.sizes() != file.shapes().at(stored) && built_shape(tensor) != built.at(stored)) {
    fail("'{}' has shape {} in {}, but {} in the model", entry.name(), file.shapes().at(stored),
         file.name(), tensor.sizes().vec());
  }
  const at::ScalarType type = file.tensor_type(stored);
  if (type != tensor.scalar_type() && !(at::isFloatingType(type) && tensor.is_floating_point())) {
    fail("'{}' has type {} in {}, but {} in the model", entry.name(), c10::toString(type),
         file.name(), c10::toString(tensor.scalar_type()));
  }
  if (file.is_compressed(stored)) check_device(tensor.device());
}

void check_nothing_is_left(const ModelFile& file, const std::vector<ModuleTensor>& entries) {
  std::set<std::string_view> known;
  for (const ModuleTensor& entry : entries) known.insert(entry.names.begin(), entry.names.end());
  const auto check = [&](const auto& by_name) {
    for (const auto& [name, value] : by_name) {
      if (!known.contains(name)) fail("{} holds {:?}, which the model lacks", file.name(), name);
    }
  };
  check(file.shapes());
  check(file.aliases());
}

/// A weight that is packed or resized leaves its storage, and a view would go on showing that.
void check_no_view_is_left(const ModelFile& file, const std::vector<ModuleTensor>& entries,
                           const std::vector<std::string>& stored) {
  std::map<const c10::StorageImpl*, std::set<const c10::TensorImpl*>> holders;
  for (const ModuleTensor& entry : entries) {
    for (const at::Tensor& holder : entry.holders) {
      if (holder.has_storage())
        holders[holder.storage().unsafeGetStorageImpl()].insert(holder.unsafeGetTensorImpl());
    }
  }
  for (size_t i = 0; i < entries.size(); ++i) {
    const at::Tensor& tensor = entries[i].tensor();
    if (!tensor.has_storage() ||
        (!file.is_compressed(stored[i]) && tensor.sizes() == file.shapes().at(stored[i])))
      continue;
    if (tensors_on(tensor.storage()) > holders.at(tensor.storage().unsafeGetStorageImpl()).size())
      fail(
          "a view or an autograd graph holds '{}', and would keep its old values; take views in "
          "forward, or after loading",
          entries[i].name());
  }
}

at::Tensor read_as(const ModelFile& file, const std::string& name, at::ScalarType type) {
  const at::Tensor stored = file.read_tensor(name);
  at::Tensor values = stored.to(type);
  if (type == at::kHalf && !values.isinf().equal(stored.isinf())) {
    fail("'{}' in {} is too large for the model's f16", name, file.name());
  }
  return values;
}

void assign(const at::Tensor& holder, const at::Tensor& values) {
  const c10::InferenceMode as_created(holder.is_inference());
  const at::NoGradGuard no_grad;
  if (is_packed(holder) || at::has_internal_overlap(holder) == at::MemOverlap::Yes) {
    restore_values(holder, values.to(holder.options(), /*non_blocking=*/false, /*copy=*/true));
    return;
  }
  holder.copy_(values);  // In place, so that strides, shared storage and any mask stay.
}

/// Collects the file's contents. Packed weights get placeholders, since their values would double
/// the model's memory.
ModelContents contents_of(const torch::nn::Module& module, const Attachments& attachments) {
  const at::NoGradGuard no_grad;
  ModelContents contents{.attachments = attachments};
  for (const ModuleTensor& entry : tensors_of(module)) {
    if (is_packed(entry.tensor())) {
      at::Tensor& stored =
          (contents.weights[entry.name()] = source_of(entry.tensor())->packed->unpack()).values;
      if (stored.defined()) stored = placeholder(stored.sizes(), stored.scalar_type());
    } else if (const at::Tensor values = dense(entry.tensor()); auto sparse = sparse_form(values)) {
      contents.sparse_tensors[entry.name()] = *std::move(sparse);
    } else {
      contents.tensors[entry.name()] = values;
    }
    if (const auto built = built_shape(entry.tensor()); entry.tensor().sizes() != built)
      contents.resized[entry.name()] = built;
    for (size_t i = 1; i < entry.names.size(); ++i) contents.aliases[entry.names[i]] = entry.name();
  }
  return contents;
}

template <typename Open>
Attachments load_from(torch::nn::Module& module, const Open& open) {
  CountedCall counted("load");
  const ModelFile file(open());
  counted.describe(file.attachments());
  load_into(module, file);
  return file.attachments();
}

}  // namespace

int64_t module_file_bytes(const torch::nn::Module& module, const Attachments& attachments) {
  return to_safetensors(contents_of(module, attachments)).file_bytes();
}

void save(const torch::nn::Module& module, const std::filesystem::path& path,
          const Attachments& attachments) {
  const CountedCall counted("save", attachments);
  // The stored values of only one packed weight are in memory at a time.
  std::map<std::string, const PackedWeight*> packed;
  for (const ModuleTensor& entry : tensors_of(module)) {
    if (entry.tensor().is_meta())
      fail("'{}' is on the meta device, and has no values to save", entry.name());
    if (is_packed(entry.tensor()))
      packed[kParts[0].of(entry.name())] = source_of(entry.tensor())->packed.get();
  }
  to_safetensors(contents_of(module, attachments))
      .write(path, [&](const std::string& name, const Emit& emit) {
        emit(packed.at(name)->unpack().values);
      });
}

void load_into(torch::nn::Module& module, const ModelFile& file) {
  const std::vector<ModuleTensor> entries = tensors_of(module);
  std::vector<std::string> stored;
  for (const ModuleTensor& entry : entries) {
    stored.push_back(stored_name(file, entry));
    check_fit(file, stored.back(), entry);
  }
  check_nothing_is_left(file, entries);
  check_no_view_is_left(file, entries, stored);

  // All is read before the module changes.
  std::map<std::string, std::shared_ptr<const PackedWeight>> packed;
  std::vector<at::Tensor> plain(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    if (!file.is_compressed(stored[i])) {
      plain[i] = read_as(file, stored[i], entries[i].tensor().scalar_type());
    } else if (!packed.contains(stored[i])) {
      packed[stored[i]] =
          PackedWeight::on(std::make_shared<PackedWeight>(file.read_weight(stored[i])),
                           entries[i].tensor().device());
    }
  }
  for (size_t i = 0; i < entries.size(); ++i) {
    const at::Tensor values = std::move(plain[i]);
    for (const at::Tensor& holder : entries[i].holders) {
      if (const auto& shape = file.shapes().at(stored[i]); holder.sizes() != shape)
        replace_values(holder, at::empty(shape, holder.options(), holder.suggest_memory_format()));
      if (values.defined()) {
        assign(holder, values);
      } else {
        set_source(holder, {.packed = packed.at(stored[i])});
      }
    }
    follow_depthwise_width(*entries[i].owner);
  }
}

Attachments load(torch::nn::Module& module, const std::filesystem::path& path) {
  return load_from(module, [&] { return open_tensors(path); });
}

Attachments load(torch::nn::Module& module, std::span<const std::byte> bytes) {
  return load_from(module, [&] { return SafetensorsReader(bytes); });
}

void unpack(torch::nn::Module& module) {
  for (const ModuleTensor& entry : tensors_of(module))
    check_can_unpack(entry.tensor(), "'" + entry.name() + "'");
  for (const ModuleTensor& entry : tensors_of(module)) {
    if (!is_packed(entry.tensor())) continue;
    const at::Tensor values = dense(entry.tensor());
    for (const at::Tensor& holder : entry.holders) restore_values(holder, values);
  }
}

SkipInitialization::SkipInitialization() : was_skipping_(set_skipping_fills(true)) {}

SkipInitialization::~SkipInitialization() { set_skipping_fills(was_skipping_); }

}  // namespace torchsmash
