#include "torchsmash/model/model.h"

#include "torchsmash/fail.h"
#include "torchsmash/model/layers.h"
#include "torchsmash/runtime/module_file.h"
#include "torchsmash/runtime/script_file.h"

namespace torchsmash {

void detail::fail_to_call(size_t inputs) {
  fail(
      "the model's forward cannot be called with {} tensor{}, or returns something other than "
      "tensors; pass Model(module, callable)",
      inputs, inputs == 1 ? "" : "s");
}

std::shared_ptr<torch::nn::Module> Model::checked(std::shared_ptr<torch::nn::Module> module) {
  if (module == nullptr) fail("the module is null");
  return module;
}

torch::nn::Module& Model::module() const {
  if (is_script()) fail("{} is TorchScript, not a module tree", name());
  return *module_;
}

int64_t Model::disk_bytes() const {
  if (origin_ && origin_->resident_bytes == resident_bytes(tensors_of(*this)))
    return origin_->file_bytes;
  if (is_script()) return torchscript_bytes(script(), extra_files());
  return to_safetensors(contents_of(*module_, attachments_)).file_bytes();
}

void Model::set_loaded_from(int64_t file_bytes) {
  origin_ = {file_bytes, resident_bytes(tensors_of(*this))};
}

}  // namespace torchsmash
