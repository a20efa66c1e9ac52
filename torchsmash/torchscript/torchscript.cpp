#include "torchsmash/torchscript/torchscript.h"

#include <torch/csrc/jit/serialization/export.h>
#include <torch/csrc/jit/serialization/import.h>

#include "torchsmash/base/counted_call.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/device/cuda_backend.h"
#include "torchsmash/torchscript/optimized_methods.h"
#include "torchsmash/torchscript/rewrites.h"
#include "torchsmash/torchscript/script_file.h"
#include "torchsmash/torchscript/torch_archive.h"

namespace torchsmash {
namespace {

void write(const jit::Module& module, Flavor flavor, const jit::ExtraFilesMap& extra_files,
           const std::function<void(std::span<const std::byte>)>& take) {
  std::exception_ptr failure;
  jit::ExportModule(with_decoders(module, flavor), guarded_sink(take, failure), extra_files);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

Attachments attachments_in(const jit::ExtraFilesMap& extra_files) {
  const auto ours = extra_files.find(kAttachmentsFile);
  return ours == extra_files.end() ? Attachments() : parse_attachments(ours->second);
}

ScriptFile read_torchscript(const std::filesystem::path& path, c10::Device device) {
  check_device(device);
  constexpr std::string_view kExtra = "extra/";
  CountedCall counted("load");
  ScriptFile file;
  expect_code(path, CodeKind::kTorchScript);
  for (const std::string& record :
       caffe2::serialize::PyTorchStreamReader(path.string()).getAllRecords()) {
    if (record.starts_with(kExtra)) file.extra_files[record.substr(kExtra.size())];
    if (record == "bytecode.pkl") {
      file.warnings.emplace_back(
          "the file has bytecode for the lite interpreter, which a compressed one will lack");
    }
  }
  try {
    file.module = jit::load(path.string(), at::kCPU, file.extra_files);
    if (name_only_cpu(file.module))
      file.warnings.emplace_back("the code names a GPU, and now names the CPU there");
    if (remove_decoders(file.module)) {
      run_unoptimized(file.module);
      optimize_methods(file.module);
    }
  } catch (const std::exception& error) {
    const std::string cause = cause_of(error);
    const bool lacks_library =
        cause.starts_with("Unknown builtin op") || cause.starts_with("Unknown type name");
    fail("cannot load '{}': {}{}", path.string(), cause,
         lacks_library ? " (link the library that defines it, or pass --load-library)" : "");
  }
  if (!device.is_cpu()) place_on(file.module, device);
  counted.describe(attachments_in(file.extra_files));
  return file;
}

jit::Module load_torchscript(const std::filesystem::path& path, c10::Device device) {
  return read_torchscript(path, device).module;
}

jit::Module load_torchscript(const std::filesystem::path& path, jit::ExtraFilesMap& extra_files) {
  ScriptFile file = read_torchscript(path);
  extra_files = std::move(file.extra_files);
  return file.module;
}

void save_torchscript(const jit::Module& module, const std::filesystem::path& path, Flavor flavor,
                      const jit::ExtraFilesMap& extra_files) {
  const CountedCall counted("save", attachments_in(extra_files));
  OutputFile out(path);
  write(module, flavor, extra_files, [&](std::span<const std::byte> bytes) { out.write(bytes); });
  out.commit();
}

int64_t torchscript_bytes(const jit::Module& module, const jit::ExtraFilesMap& extra_files,
                          Flavor flavor) {
  int64_t total = 0;
  write(module, flavor, extra_files,
        [&](std::span<const std::byte> bytes) { total += std::ssize(bytes); });
  return total;
}

}  // namespace torchsmash
