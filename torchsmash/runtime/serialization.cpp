#include "torchsmash/runtime/serialization.h"

#include "torchsmash/base/counted_call.h"
#include "torchsmash/runtime/module_file.h"
#include "torchsmash/runtime/module_tensors.h"
#include "torchsmash/torchscript/torch_archive.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {
namespace {

template <typename Open>
Attachments load_from(torch::nn::Module& module, const Open& open) {
  CountedCall counted("load");
  const ModelFile file(open());
  counted.describe(file.attachments());
  load_into(module, file);
  return file.attachments();
}

}  // namespace

void save(const torch::nn::Module& module, const std::filesystem::path& path,
          const Attachments& attachments) {
  const CountedCall counted("save", attachments);
  write_module_file(module, attachments, path);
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
