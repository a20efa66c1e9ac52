// `torch::save` and `jit::Module::save` empty their file before they find that a packed weight has
// no storage, and LibTorch has no hook that runs earlier. So this library defines the function that
// both call, which the dynamic linker then prefers, and hands on whatever LibTorch can save.
#include <dlfcn.h>
#include <torch/csrc/jit/serialization/export.h>

#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torch::jit {

void ExportModule(const Module& module, const std::string& filename, const ExtraFilesMap& metadata,
                  bool bytecode_format, bool save_mobile_debug_info, bool use_flatbuffer) {
  c10::IValue(module._ivalue()).visit([](const c10::IValue& value) {
    // It throws for a tensor that has none, and says how to save that.
    if (value.isTensor() && torchsmash::payload_of(value.toTensor()) != nullptr)
      value.toTensor().storage();
    // What `__getstate__` returns is saved in place of the attributes.
    const bool is_opaque =
        value.isPyObject() ||
        (value.isObject() && value.toObjectRef().type()->findMethod("__getstate__") != nullptr);
    return is_opaque;
  });
  using Export =
      void (*)(const Module&, const std::string&, const ExtraFilesMap&, bool, bool, bool);
  Dl_info own = {};
  dladdr(reinterpret_cast<void*>(static_cast<Export>(ExportModule)), &own);
  const auto original = reinterpret_cast<Export>(
      own.dli_sname == nullptr ? nullptr : dlsym(RTLD_NEXT, own.dli_sname));
  TORCH_CHECK(original != nullptr, "torchsmash cannot find LibTorch's own ExportModule");
  original(module, filename, metadata, bytecode_format, save_mobile_debug_info, use_flatbuffer);
}

}  // namespace torch::jit
