#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>
#include <caffe2/serialize/inline_container.h>

#include <future>
#include <set>

#include "torchsmash/base/counted_call.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/device/cuda_backend.h"
#include "torchsmash/io/weight_entry.h"
#include "torchsmash/pt2/archive.h"
#include "torchsmash/pt2/decoders.h"
#include "torchsmash/torchscript/torch_archive.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash::pt2 {
namespace {

namespace fs = std::filesystem;

/// A strided view of a record. Tensors with equal views are tied.
struct RecordView {
  std::string record;
  at::ScalarType type;
  int64_t offset;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  auto operator<=>(const RecordView&) const = default;
};

class ArchiveReader {
 public:
  ArchiveReader(const fs::path& path, c10::Device device)
      : zip_(path.string()), most_bytes_(kMaxDeflatedBytes + 100 * fs::file_size(path)) {
    archive_.device = device;
    size_t bytes = 0;
    for (const std::string& name : zip_.getAllRecords()) {
      if (name.empty() || name.ends_with('/')) continue;
      bytes += std::min(zip_.getRecordSize(name), most_bytes_ + 1);
      if (bytes > most_bytes_) fail("its records would take more than 100 times its size");
      names_.insert(name);
    }
  }

  Archive read() {
    if (const std::string format = take("archive_format"); format != "pt2")
      fail("its archive format is {:.20?}, not \"pt2\"", format);
    if (const std::string version = take("archive_version"); version != "0")
      fail("its archive version is {:.20?}, and torchsmash reads version 0", version);
    if (names_.contains("byteorder") && take("byteorder") != "little") fail("it is big-endian");
    const json manifest = read_manifest();
    for (const std::string& method : method_names())
      archive_.add(read_document(method, optional_member(manifest, method.c_str())));
    const std::string attachments = std::string("extra/") + kAttachmentsFile;
    if (names_.contains(attachments)) archive_.attachments = parse_attachments(take(attachments));
    taken_.insert({".data/version", ".data/serialization_id", "version",
                   std::string("extra/") + kExportMark});
    std::map<std::string, std::string> others;
    for (const std::string& name : names_) {
      if (!taken_.contains(name)) others[name] = peek(name);
    }
    archive_.records = std::make_shared<decltype(others)>(std::move(others));
    return std::move(archive_);
  }

 private:
  std::tuple<at::DataPtr, size_t> bytes_of(const std::string& name) {
    if (!names_.contains(name)) fail("it is damaged: it lacks the record {:?}", name);
    return zip_.getRecord(name);
  }

  std::string peek(const std::string& name) {
    const auto [data, size] = bytes_of(name);
    return size == 0 ? "" : std::string(static_cast<const char*>(data.get()), size);
  }

  /// Reads a record that the writer makes anew.
  std::string take(const std::string& name) { return peek(*taken_.insert(name).first); }

  json read_manifest() {
    if (!names_.contains(kManifestRecord)) return {};
    json manifest = parse_json(take(kManifestRecord), kManifestRecord);
    check_version(manifest, kManifestVersion, "it");
    check_keys(manifest, {"version", "programs"}, "it");
    return std::move(manifest.at("programs"));
  }

  /// `entry` is the method's in the manifest, or null.
  Document read_document(const std::string& method, const json& entry) {
    // A small model's graph takes longer to parse than its tensors take to read and pack.
    std::future<json> program =
        std::async(at::get_num_threads() > 1 ? std::launch::async : std::launch::deferred,
                   [text = take(program_record(method)), &method, skips = decoder_metas(entry)] {
                     return parse_json(text, program_record(method), skips);
                   });
    Document document{method, {}};
    read_tensors(document, /*of_constants=*/false);
    read_tensors(document, /*of_constants=*/true);
    const std::vector<at::Tensor> weights =
        restorer_.restore_weights(document, entry, archive_.device);
    document.program = program.get();
    restore_graph(document, entry, weights);
    return document;
  }

  std::vector<std::string> method_names() const {
    std::vector<std::string> methods;
    for (const std::string& name : names_) {
      const fs::path record(name);
      if (name.starts_with("data/aotinductor/"))
        fail(
            "it is an AOTInductor package, with compiled code; pass the file from "
            "torch.export.save");
      if (record.parent_path() == "models" && record.extension() == ".json")
        methods.push_back(record.stem().string());
    }
    if (methods.empty()) fail("it holds no exported program");
    return methods;
  }

  void read_tensors(Document& document, bool of_constants) {
    const std::string index = index_record(document.name, of_constants);
    if (!names_.contains(index) &&
        names_.contains(tensor_folder(of_constants) + document.name + ".pt"))
      fail("it has the old layout of PyTorch 2.8, with pickled weights; {}", kSaveProgramAgain);
    const json config = parse_json(peek(index), index).at("config");
    for (const auto& [name, entry] : config.get_ref<const json::object_t&>()) {
      if (entry.at("use_pickle").get<bool>())
        fail(
            "{:?} is pickled, as a tensor subclass or an object is, and torchsmash unpickles "
            "nothing; export the model with plain tensors",
            name);
      const json& meta = entry.at("tensor_meta");
      const auto constants = [&](const char* key) {
        return c10::fmap(items_of(meta.at(key)),
                         [](const json& n) { return integer_of(n.at("as_int")); });
      };
      if (meta.at("layout") != kStridedLayout) fail("{:?} is a sparse tensor", name);
      const RecordView view{tensor_folder(of_constants) + text_of(entry.at("path_name")),
                            scalar_type_of(meta.at("dtype")),
                            integer_of(meta.at("storage_offset").at("as_int")), constants("sizes"),
                            constants("strides")};
      at::Tensor& tensor = tensors_[view];
      if (!tensor.defined()) tensor = tensor_of(view, name);
      const bool is_parameter = entry.at("is_param").get<bool>();
      if (is_parameter && meta.at("requires_grad").get<bool>()) tensor.set_requires_grad(true);
      document.tensors[name] = {tensor, is_parameter, of_constants, meta.at("device")};
    }
  }

  at::Tensor tensor_of(const RecordView& view, const std::string& name) {
    at::Tensor& bytes = storages_[view.record];
    if (!bytes.defined()) {
      auto [data, size] = bytes_of(*taken_.insert(view.record).first);
      const at::Storage storage(at::Storage::use_byte_size_t(), size, std::move(data));
      bytes = at::empty({0}, at::kByte).set_(storage).to(archive_.device);
    }
    check_view(view, name, bytes.numel());
    return on_storage_of(bytes, view.type, view.sizes, view.strides, view.offset);
  }

  void check_view(const RecordView& view, const std::string& name, int64_t record_bytes) const {
    const auto is_negative = [](int64_t n) { return n < 0; };
    if (view.sizes.size() != view.strides.size() || std::ssize(view.sizes) > kMaxAxes ||
        view.offset < 0 || std::ranges::any_of(view.sizes, is_negative) ||
        std::ranges::any_of(view.strides, is_negative))
      fail("{:?} has impossible sizes or strides", name);
    // Doubles cannot overflow, and are exact for every size that could pass.
    const auto element = static_cast<double>(c10::elementSize(view.type));
    double elements = 1;
    auto last = static_cast<double>(view.offset);
    for (size_t axis = 0; axis < view.sizes.size(); ++axis) {
      elements *= static_cast<double>(std::max<int64_t>(view.sizes[axis], 1));
      last += static_cast<double>(std::max<int64_t>(view.sizes[axis], 1) - 1) *
              static_cast<double>(view.strides[axis]);
    }
    const auto most = static_cast<double>(most_bytes_);
    if (elements * element > most || last * element > most)
      fail("{:?} is out of range: it would take more than 100 times the file's size", name);
    if (std::ranges::count(view.sizes, 0) > 0) return;
    if (record_bytes == 0)
      fail("{:?} is empty, as a fake or meta tensor is; export the model with its real weights",
           name);
    if ((last + 1) * element > static_cast<double>(record_bytes))
      fail("{:?} is out of range: it ends beyond the {} bytes of its record", name, record_bytes);
  }

  caffe2::serialize::PyTorchStreamReader zip_;
  size_t most_bytes_;
  std::set<std::string> names_;
  std::set<std::string> taken_;
  std::map<std::string, at::Tensor> storages_;
  std::map<RecordView, at::Tensor> tensors_;
  WeightRestorer restorer_;
  Archive archive_;
};

}  // namespace

Archive read_archive(const fs::path& path, c10::Device device) {
  check_device(device);
  CountedCall counted("load");
  expect_code(path, CodeKind::kProgram);
  const c10::InferenceMode for_autograd(false);
  const at::NoGradGuard no_grad;
  try {
    Archive archive = ArchiveReader(path, device).read();
    counted.describe(archive.attachments);
    return archive;
  } catch (const Error& error) {
    throw Error(error.kind(), fmt::format("cannot load '{}': {}", path.string(), error.what()));
  } catch (const json::exception& error) {
    fail("cannot load '{}': it is damaged: {}", path.string(), first_line(error));
  } catch (const c10::Error& error) {
    fail("cannot load '{}': it is damaged: {}", path.string(), first_line(error));
  }
}

}  // namespace torchsmash::pt2
