#include <ATen/ATen.h>
#include <caffe2/serialize/inline_container.h>

#include <set>

#include "torchsmash/base/counted_call.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/base/text.h"
#include "torchsmash/pt2/archive.h"
#include "torchsmash/pt2/decoders.h"
#include "torchsmash/pt2/rewrites.h"
#include "torchsmash/torchscript/torch_archive.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash::pt2 {
namespace {

/// Bakes masks in. A file holds whole storages, so this also frees tensors from one that they
/// shared with compressed weights.
void make_tensors_plain(std::vector<Document>& documents, bool may_unshare) {
  std::map<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> plain;
  std::map<const c10::StorageImpl*, size_t> bytes_in_use;
  for (const Document& document : documents) {
    for (const auto& [name, held] : document.tensors) {
      const auto [entry, is_new] = plain.try_emplace(held.tensor.unsafeGetTensorImpl());
      if (!is_new) continue;
      const at::Tensor values = dense(held.tensor).detach();
      entry->second = {held.tensor, values};
      bytes_in_use[values.storage().unsafeGetStorageImpl()] += values.nbytes();
    }
  }
  for (auto& [key, pair] : plain) {
    auto& [original, values] = pair;
    const c10::Storage& storage = values.storage();
    if (may_unshare && 2 * bytes_in_use[storage.unsafeGetStorageImpl()] < storage.nbytes())
      values = values.clone();
    values.set_requires_grad(original.requires_grad());
  }
  for (Document& document : documents) {
    for (auto& [name, held] : document.tensors)
      held.tensor = plain.at(held.tensor.unsafeGetTensorImpl()).second;
  }
}

class ArchiveWriter {
 public:
  ArchiveWriter(const Archive& archive, const ByteSink& take)
      : others_(*archive.records), zip_(guarded_sink(take, failure_)) {
    zip_.setMinVersion(6);
  }

  void add(const std::string& name, std::string_view bytes) {
    constexpr size_t kMinDeflated = 256;
    const bool deflates =
        bytes.size() >= kMinDeflated && deflated_ + bytes.size() <= kMaxDeflatedBytes;
    if (deflates) deflated_ += bytes.size();
    zip_.writeRecord(name, bytes.empty() ? "" : bytes.data(), bytes.size(), deflates);
    written_.insert(name);
  }

  void add_tensors(const Document& document, bool of_constants) {
    const std::string record = index_record(document.name, of_constants);
    json index = json::parse(others_.at(record), nullptr, true, /*ignore_comments=*/true);
    json before = std::exchange(index["config"], json::object());
    for (const auto& [name, held] : document.tensors) {
      if (held.is_constant != of_constants) continue;
      json entry = before.contains(name) ? std::move(before[name]) : json::object();
      entry.merge_patch({{"path_name", add_storage(held.tensor, of_constants)},
                         {"is_param", held.is_parameter},
                         {"use_pickle", false}});
      entry["tensor_meta"].update(meta_of(held.tensor, held.device));
      index["config"][name] = std::move(entry);
    }
    add(record, index.dump());
  }

  void finish() {
    for (const auto& [name, bytes] : others_) {
      if (!written_.contains(name)) add(name, bytes);
    }
    zip_.writeEndOfFile();
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  /// Writes the tensor's storage unless that is done, and returns its name within its folder.
  std::string add_storage(const at::Tensor& tensor, bool of_constants) {
    const c10::Storage& storage = tensor.storage();
    // PyTorch reads a record in the dtype of its first tensor.
    std::string& name =
        storages_[{storage.unsafeGetStorageImpl(), tensor.scalar_type(), of_constants}];
    if (!name.empty()) return name;
    do {
      name = fmt::format("{}_{}", of_constants ? "tensor" : "weight", next_number_++);
    } while (others_.contains(tensor_folder(of_constants) + name));
    const at::Tensor bytes =
        on_storage_of(tensor, at::kByte, static_cast<int64_t>(storage.nbytes()), 1, 0).cpu();
    zip_.writeRecord(tensor_folder(of_constants) + name,
                     bytes.numel() == 0 ? "" : bytes.const_data_ptr(), bytes.nbytes());
    return name;
  }

  const std::map<std::string, std::string>& others_;
  std::exception_ptr failure_;
  caffe2::serialize::PyTorchStreamWriter zip_;
  std::set<std::string> written_;
  std::map<std::tuple<const c10::StorageImpl*, at::ScalarType, bool>, std::string> storages_;
  size_t next_number_ = 0;
  size_t deflated_ = 0;
};

}  // namespace

void write_archive(const Archive& archive, bool is_export, const ByteSink& take) {
  const at::NoGradGuard no_grad;
  std::vector<Document> documents;
  json programs = json::object();
  WeightStorer storer;
  for (const std::shared_ptr<const Method>& method : archive.methods) {
    Document& document = documents.emplace_back(method->document());
    update_shapes(document, *method, archive.device);
    if (json own = storer.store(document, method->graph()); !own.is_null())
      programs[method->name()] = std::move(own);
  }
  make_tensors_plain(documents, std::ranges::none_of(archive.methods, &Method::has_state));

  ArchiveWriter writer(archive, take);
  writer.add("archive_format", "pt2");
  writer.add("archive_version", "0");
  for (const Document& document : documents) {
    writer.add(program_record(document.name), document.program.dump());
    writer.add_tensors(document, /*of_constants=*/false);
    writer.add_tensors(document, /*of_constants=*/true);
  }
  if (!programs.empty())
    writer.add(kManifestRecord, json{{"version", kManifestVersion}, {"programs", programs}}.dump());
  if (!archive.attachments.empty())
    writer.add(std::string("extra/") + kAttachmentsFile, attachments_text(archive.attachments));
  if (is_export) writer.add(std::string("extra/") + kExportMark, "float");
  writer.finish();
}

void save_archive(const Archive& archive, const std::filesystem::path& path, bool is_export) {
  const CountedCall counted("save", archive.attachments);
  OutputFile out(path);
  write_archive(archive, is_export, [&](std::span<const std::byte> bytes) { out.write(bytes); });
  out.commit();
}

}  // namespace torchsmash::pt2
