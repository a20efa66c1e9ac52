#include "torchsmash/torchscript/torch_archive.h"

#include <c10/util/accumulate.h>
#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/import.h>

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/io/state_dict.h"

namespace torchsmash {
namespace {

namespace fs = std::filesystem;
using Archive = caffe2::serialize::PyTorchStreamReader;

enum class Kind { kNoArchive, kProgram, kTorchScript, kSavedModule, kPickle };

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
    if (archive.hasRecord("archive_format")) return Kind::kProgram;
    for (const std::string& name : archive.getAllRecords())
      check_growth(archive.getRecordSize(name), name, path);
    if (!archive.hasRecord("constants.pkl")) {
      if (archive.hasRecord("data.pkl")) return Kind::kPickle;
      fail("'{}' is an archive from PyTorch, but holds no program, TorchScript or state dict",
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
    // PyTorch's reader cannot open these, but their first records have telling names.
    const std::string start = InputFile(path).start(4096);
    if (start.find("serialized_exported_program.json") != std::string::npos)
      fail("'{}' has the old .pt2 layout of PyTorch 2.7 and before; {}", path.string(),
           kSaveProgramAgain);
    if (start.find("data/aotinductor/") != std::string::npos)
      fail(
          "'{}' is an AOTInductor package, with compiled code; pass the file from "
          "torch.export.save",
          path.string());
    refuse_damaged(path);
  }
}

void refuse_code(const fs::path& path, Kind kind, std::string_view remark) {
  if (kind == Kind::kProgram)
    fail("'{}' is a .pt2 program, {}; in C++, load_program opens it", path.string(), remark);
  if (kind == Kind::kTorchScript)
    fail("'{}' is TorchScript, {}; in C++, load_torchscript opens it", path.string(), remark);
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

Attachments parse_attachments(std::string_view text) try {
  return parse_json(text, kAttachmentsFile).at("attachments").get<Attachments>();
} catch (const nlohmann::json::exception& error) {
  fail("the archive's {} is damaged: {}", kAttachmentsFile, first_line(error));
}

std::string attachments_text(const Attachments& attachments) try {
  return nlohmann::json{{"attachments", attachments}}.dump();
} catch (const nlohmann::json::type_error&) {
  fail("an attachment is not UTF-8 text");
}

std::function<size_t(const void*, size_t)> guarded_sink(
    std::function<void(std::span<const std::byte>)> take, std::exception_ptr& failure) {
  return [take = std::move(take), &failure](const void* data, size_t size) {
    try {
      if (!failure) take({static_cast<const std::byte*>(data), size});
    } catch (const Error&) {
      failure = std::current_exception();
    }
    return size;
  };
}

std::optional<CodeKind> code_in(const fs::path& path) {
  std::error_code absent;
  const Kind kind = fs::is_regular_file(path, absent) ? kind_of(path) : Kind::kNoArchive;
  if (kind == Kind::kProgram) return CodeKind::kProgram;
  return kind == Kind::kTorchScript ? std::optional(CodeKind::kTorchScript) : std::nullopt;
}

void expect_code(const fs::path& path, CodeKind wanted) {
  const Kind kind = kind_of(path);
  if (kind == (wanted == CodeKind::kProgram ? Kind::kProgram : Kind::kTorchScript)) return;
  refuse_code(path, kind, wanted == CodeKind::kProgram ? "not a .pt2 program" : "not TorchScript");
  open_tensors(path);
  fail("'{}' is {}, with no code to run; load it into its module, or export that with torch.export",
       path.string(),
       kind == Kind::kPickle        ? "a state dict"
       : kind == Kind::kSavedModule ? "a module's tensors from torch::save"
                                    : "a safetensors file");
}

SafetensorsReader open_tensors(const fs::path& path, std::string_view if_code) {
  const Kind kind = kind_of(path);
  refuse_code(path, kind, if_code);
  if (kind == Kind::kNoArchive) return SafetensorsReader(path);
  return kind == Kind::kPickle ? open_state_dict(path) : open_saved_module(path);
}

}  // namespace torchsmash
