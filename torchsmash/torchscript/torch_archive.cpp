#include "torchsmash/torchscript/torch_archive.h"

#include <c10/util/accumulate.h>
#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/import.h>

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/io/state_dict.h"

namespace torchsmash {
namespace {

namespace fs = std::filesystem;
using Archive = caffe2::serialize::PyTorchStreamReader;

enum class Kind { kNoArchive, kTorchScript, kSavedModule, kPickle };

constexpr size_t kLongestText = 100'000'000;

/// A zip file's records can be deflated, and a tensor can repeat its storage's elements.
void check_growth(size_t bytes, const std::string& name, const fs::path& path) {
  constexpr size_t kMaxGrowth = 100;
  if (bytes > kLongestText && bytes / kMaxGrowth > fs::file_size(path)) {
    fail("{:?} in '{}' would take {} bytes, more than {} times the file's size", name,
         path.string(), bytes, kMaxGrowth);
  }
}

[[noreturn]] void refuse_damaged(const fs::path& path) {
  fail("'{}' is a zip archive that is truncated, damaged or not from PyTorch", path.string());
}

/// Reads a record that holds a pickle or code.
std::string read_record(Archive& archive, const std::string& name, const fs::path& path) {
  if (archive.getRecordSize(name) > kLongestText)
    fail("{:?} in '{}' has more than {} bytes", name, path.string(), kLongestText);
  const auto [data, size] = archive.getRecord(name);
  return {static_cast<const char*>(data.get()), size};
}

Kind kind_of(const fs::path& path) {
  if (InputFile(path).start(4) != "PK\3\4") return Kind::kNoArchive;
  try {
    Archive archive(path.string());
    for (const std::string& name : archive.getAllRecords())
      check_growth(archive.getRecordSize(name), name, path);
    if (archive.hasRecord("archive_format") ||
        archive.hasRecord("serialized_exported_program.json")) {
      fail(
          "'{}' is a torch.export program (.pt2); in Python, trace its module with "
          "torch.jit.trace, or "
          "save its state_dict",
          path.string());
    }
    if (!archive.hasRecord("constants.pkl")) {
      if (archive.hasRecord("data.pkl")) return Kind::kPickle;
      fail("'{}' is an archive from PyTorch, but holds neither TorchScript nor a state dict",
           path.string());
    }
    // torch::save writes the same archive, with classes that have no methods.
    const auto defines_method = [&](const std::string& name) {
      return name.starts_with("code/") && name.ends_with(".py") &&
             read_record(archive, name, path).find("  def ") != std::string::npos;
    };
    return std::ranges::any_of(archive.getAllRecords(), defines_method) ? Kind::kTorchScript
                                                                        : Kind::kSavedModule;
  } catch (const c10::Error&) {
    refuse_damaged(path);
  }
}

SafetensorsReader open_state_dict(const fs::path& path) try {
  const auto archive = std::make_shared<Archive>(path.string());
  const std::string file = fmt::format("'{}'", path.string());
  if (archive->hasRecord("byteorder") && read_record(*archive, "byteorder", path) != "little") {
    fail("{} is big-endian; load it in Python, and save it again", file);
  }
  SafetensorsReader::Foreign tensors;
  std::map<std::string, PickledTensor> by_name;
  std::map<PickledTensor, std::string> first_names;
  for (const auto& [name, tensor] :
       parse_state_dict(read_record(*archive, "data.pkl", path), file)) {
    check_growth(c10::multiply_integers(tensor.shape) * c10::elementSize(tensor.type), name, path);
    if (const auto [first, is_new] = first_names.emplace(tensor, name); !is_new) {
      tensors.aliases[name] = first->second;
      continue;
    }
    tensors.entries[name] = {tensor.type, tensor.shape};
    by_name[name] = tensor;
  }
  tensors.fetch = [archive, by_name, file](const std::string& name) {
    const PickledTensor& tensor = by_name.at(name);
    try {
      auto [data, size] = archive->getRecord("data/" + tensor.storage);
      const at::Storage storage(at::Storage::use_byte_size_t(), size, std::move(data));
      return at::empty({0}, tensor.type)
          .set_(storage)
          .as_strided(tensor.shape, tensor.strides, tensor.offset);
    } catch (const c10::Error& error) {
      fail("{:?} in {} is damaged: {}", name, file, first_line(error));
    }
  };
  return {path, std::move(tensors)};
} catch (const c10::Error&) {
  refuse_damaged(path);
}

SafetensorsReader open_saved_module(const fs::path& path) {
  SafetensorsReader::Foreign tensors;
  std::map<std::string, at::Tensor> by_name;
  std::map<const void*, std::string> first_names;
  try {
    for (const auto& [name, value] : torch::jit::load(path.string(), at::kCPU).named_attributes()) {
      if (!value.isTensor() || !value.toTensor().defined()) continue;
      const at::Tensor& tensor = value.toTensor();
      if (const auto [first, is_new] = first_names.emplace(tensor.unsafeGetTensorImpl(), name);
          !is_new) {
        tensors.aliases[name] = first->second;
        continue;
      }
      tensors.entries[name] = {tensor.scalar_type(), tensor.sizes().vec()};
      by_name[name] = tensor.detach();
    }
  } catch (const std::exception& error) {
    fail("'{}' is damaged: {}", path.string(), first_line(error));
  }
  tensors.fetch = [by_name](const std::string& name) { return by_name.at(name); };
  return {path, std::move(tensors)};
}

}  // namespace

bool is_torchscript(const fs::path& path) {
  std::error_code absent;
  return fs::is_regular_file(path, absent) && kind_of(path) == Kind::kTorchScript;
}

std::vector<std::string> torchscript_records(const fs::path& path) {
  const Kind kind = kind_of(path);
  if (kind == Kind::kTorchScript) return Archive(path.string()).getAllRecords();
  open_tensors(path);
  fail(
      "'{}' is {}, with no code to run; load it into its module, or export that with "
      "torch.jit.trace",
      path.string(),
      kind == Kind::kPickle        ? "a state dict"
      : kind == Kind::kSavedModule ? "a module's tensors from torch::save"
                                   : "a safetensors file");
}

SafetensorsReader open_tensors(const fs::path& path, std::string_view if_torchscript) {
  const Kind kind = kind_of(path);
  if (kind == Kind::kTorchScript) fail("'{}' is TorchScript, {}", path.string(), if_torchscript);
  if (kind == Kind::kNoArchive) return SafetensorsReader(path);
  return kind == Kind::kPickle ? open_state_dict(path) : open_saved_module(path);
}

}  // namespace torchsmash
