// Tells whether a file is an earlier output of a command, which may then replace it.
#include <caffe2/serialize/inline_container.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "torchsmash/base/counted_call.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/base/text.h"
#include "torchsmash/cli/inputs.h"
#include "torchsmash/io/model_file.h"
#include "torchsmash/io/safetensors.h"
#include "torchsmash/torchscript/torch_archive.h"

namespace torchsmash::cli {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

bool starts_with_mark(const fs::path& path, std::string_view start, std::string_view mark) {
  constexpr int64_t kHeadBytes = 4096;
  const std::string head = read_file(path, kHeadBytes);
  return head.starts_with(start) && head.find(mark) != std::string::npos;
}

/// Returns null unless the file is a JSON object. The first byte tells, so a model is not read.
json object_in(const fs::path& path) {
  return read_file(path, 1) == "{" ? parse_json(read_file(path), path.string()) : json();
}

bool are_statistics(const json& object) {
  const auto is_numbers = [](const json& value) {
    return value.is_number() || (value.is_array() && std::ranges::all_of(value, &json::is_number));
  };
  return object.is_object() && std::ranges::all_of(object, is_numbers);
}

bool is_earlier_archive(const fs::path& path, Written kind) {
  caffe2::serialize::PyTorchStreamReader archive(path.string());
  if (archive.hasRecord(std::string("extra/") + kExportMark)) return kind == Written::kExport;
  // An uncompressed model has attachments too if it carries a processor, but no smash config.
  const auto [bytes, size] = archive.getRecord(std::string("extra/") + kAttachmentsFile);
  const std::string_view text(static_cast<const char*>(bytes.get()), size);
  return kind == Written::kSmashedModel && text.find(kConfigAttachment) != std::string_view::npos;
}

/// A file that cannot be read as that kind is not an earlier output.
bool is_earlier(const fs::path& path, Written kind) try {
  switch (kind) {
    case Written::kSmashedModel:
      return code_in(path) ? is_earlier_archive(path, kind)
                           : ModelFile(open_tensors(path)).is_ours();
    case Written::kExport:
      if (code_in(path)) return is_earlier_archive(path, kind);
      return starts_with_mark(path, "GGUF", "torchsmash") ||
             SafetensorsReader(path).metadata().contains("quantization");
    case Written::kStatistics:
      return are_statistics(object_in(path));
    case Written::kPlan:
      return object_in(path).contains("version") && object_in(path).contains("layers");
    case Written::kReport:
      break;
  }
  return starts_with_mark(path, "model,metric,value", "") ||
         starts_with_mark(path, "<!", "torchsmash") || object_in(path).contains("models");
} catch (const Error&) {
  return false;
} catch (const c10::Error&) {
  return false;
}

}  // namespace

void refuse_other_file(const fs::path& path, Written kind, bool force) {
  std::error_code absent;
  if (!fs::is_regular_file(path, absent)) return;
  if (force) return fs::permissions(path, fs::perms::owner_write, fs::perm_options::add, absent);
  if (is_read_only(path)) fail("'{}' is read-only; --force replaces it", path.string());
  if (fs::file_size(path) > 0 && !is_earlier(path, kind))
    fail("'{}' exists, and is not an earlier output of this command; --force replaces it",
         path.string());
}

}  // namespace torchsmash::cli
