// Readers for the named datasets, in their original file formats.
#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/data/sources.h"
#include "torchsmash/hub/download/archives.h"

namespace torchsmash::hub {
namespace {

namespace fs = std::filesystem;

/// Finds a dataset's files as they were downloaded, or as any usual tool unpacks them.
class DatasetFiles {
 public:
  DatasetFiles(fs::path folder, const char* subfolder, const std::string& archive = "")
      : folder_(std::move(folder)), places_{folder_, folder_ / subfolder} {
    if (!archive.empty() && fs::is_regular_file(folder_ / archive))
      unpacked_ = read_archive(folder_ / archive);
  }

  bool has(const std::string& name) const { return unpacked_.contains(name) || find(name); }

  std::string read(const std::string& name) const {
    if (unpacked_.contains(name)) return unpacked_.at(name);
    const std::optional<fs::path> path = find(name);
    if (!path) fail("'{}' lacks {}", folder_.string(), name);
    if (path->extension() == ".gz") return read_archive(*path)[name];
    return path->extension() == ".raw" ? read_text_file(*path) : read_file(*path);
  }

  [[noreturn]] void refuse(const std::string& name) const {
    fail("{} in '{}' is truncated or damaged", name, folder_.string());
  }

 private:
  std::optional<fs::path> find(const std::string& name) const {
    for (const fs::path& place : places_) {
      for (const fs::path& path : {place / name, place / (name + ".gz")}) {
        std::error_code absent;
        if (fs::is_regular_file(path, absent)) return path;
      }
    }
    return std::nullopt;
  }

  fs::path folder_;
  std::vector<fs::path> places_;
  std::map<std::string, std::string> unpacked_;
};

at::Tensor tensor_of(std::string_view bytes) {
  return at::tensor(at::ArrayRef(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()));
}

struct ImageSet {
  at::Tensor images;
  at::Tensor labels;
};

/// These datasets have no validation split, so the last tenth of the training split serves as one.
DataModule from_images(const std::optional<ImageSet>& train, const ImageSet& test,
                       const fs::path& folder, const DataOptions& options) {
  const auto part = [&](const ImageSet& all, int64_t begin, int64_t end) {
    const auto read = [all, begin](int64_t i) {
      return Batch{{all.images[begin + i]}, all.labels[begin + i].to(at::kLong)};
    };
    return begin == end ? DataModule()
                        : from_raw_samples(end - begin, read, options, {{"data", folder.string()}});
  };
  const DataModule tests = part(test, 0, test.labels.size(0));
  if (!train) return DataModule::from_splits({}, {}, tests);
  const int64_t count = train->labels.size(0);
  return DataModule::from_splits(part(*train, 0, count - count / 10),
                                 part(*train, count - count / 10, count), tests);
}

/// An IDX file holds 0, 0, the type 8 (uint8), the number of axes, each length as a big-endian
/// 32-bit integer, and then the data.
at::Tensor read_idx(const DatasetFiles& files, const std::string& name, char axes) {
  const std::string bytes = files.read(name);
  const size_t start = 4 + 4 * axes;
  if (bytes.size() <= start || !bytes.starts_with(std::string{0, 0, 8, axes})) files.refuse(name);
  std::vector<int64_t> shape(axes);
  for (size_t i = 4; i < start; ++i)
    shape[i / 4 - 1] = 256 * shape[i / 4 - 1] + static_cast<uint8_t>(bytes[i]);
  double elements = 1;
  for (const int64_t length : shape) elements *= static_cast<double>(length);
  if (elements != static_cast<double>(bytes.size() - start)) files.refuse(name);
  return tensor_of(std::string_view(bytes).substr(start)).view(shape);
}

std::optional<DataModule> read_mnist(const fs::path& folder, const DataOptions& options) {
  const DatasetFiles files(folder, "raw");
  const auto read = [&](const std::string& set) -> std::optional<ImageSet> {
    const std::string images = set + "-images-idx3-ubyte";
    const std::string labels = set + "-labels-idx1-ubyte";
    if (!files.has(images)) return std::nullopt;
    ImageSet loaded{read_idx(files, images, 3).unsqueeze(1), read_idx(files, labels, 1)};
    if (loaded.images.size(0) != loaded.labels.size(0)) files.refuse(labels);
    return loaded;
  };
  const std::optional<ImageSet> test = read("t10k");
  if (!test) return std::nullopt;
  return from_images(read("train"), *test, folder, options);
}

/// A record is a label and then the red, green and blue planes.
std::optional<DataModule> read_cifar(const fs::path& folder, const DataOptions& options) {
  constexpr int64_t kRecord = 1 + 3 * 32 * 32;
  const DatasetFiles files(folder, "cifar-10-batches-bin", "cifar-10-binary.tar.gz");
  if (!files.has("test_batch.bin")) return std::nullopt;
  const auto read = [&](const std::vector<std::string>& names) {
    std::vector<at::Tensor> parts;
    for (const std::string& name : names) {
      const std::string bytes = files.read(name);
      if (bytes.empty() || bytes.size() % kRecord != 0) files.refuse(name);
      parts.push_back(tensor_of(bytes).view({-1, kRecord}));
    }
    const at::Tensor records = at::cat(parts);
    return ImageSet{records.slice(1, 1).unflatten(1, {3, 32, 32}), records.select(1, 0)};
  };
  std::optional<ImageSet> train;
  if (files.has("data_batch_1.bin"))
    train = read({"data_batch_1.bin", "data_batch_2.bin", "data_batch_3.bin", "data_batch_4.bin",
                  "data_batch_5.bin"});
  return from_images(train, read({"test_batch.bin"}), folder, options);
}

std::optional<DataModule> read_wikitext(const fs::path& folder, const DataOptions& options) {
  const DatasetFiles files(folder, "wikitext-2-raw", "wikitext-2-raw-v1.zip");
  if (!files.has("wiki.test.raw")) return std::nullopt;
  if (options.tokenizer == nullptr) fail("WikiText is text, which needs a model with a tokenizer");
  const auto read = [&](const std::string& name) {
    return files.has(name)
               ? DataModule::from_text(files.read(name), *options.tokenizer, options.text)
               : DataModule();
  };
  return DataModule::from_splits(read("wiki.train.raw"), read("wiki.valid.raw"),
                                 read("wiki.test.raw"));
}

}  // namespace

std::optional<DataModule> read_dataset_folder(const fs::path& folder, const DataOptions& options) {
  for (const auto read : {read_mnist, read_cifar, read_wikitext}) {
    if (std::optional<DataModule> data = read(folder, options)) return data;
  }
  return std::nullopt;
}

}  // namespace torchsmash::hub
