// The pickle of a state dict, and the binary files of datasets and of inputs.
#include <caffe2/serialize/inline_container.h>

#include "tests/fuzz/harness.h"
#include "torchsmash/hub/data/sources.h"
#include "torchsmash/hub/download/archives.h"
#include "torchsmash/io/state_dict.h"
#include "torchsmash/torchscript/torch_archive.h"

namespace torchsmash::fuzz {
namespace {

void pickle(const std::string& bytes) { parse_state_dict(bytes, "the input"); }

/// In an archive with one storage, so that offsets and strides are put to use.
void archived_pickle(const std::string& bytes) {
  const std::filesystem::path path = file_with("", "weights.pt");
  const std::string storage(96, 's');
  caffe2::serialize::PyTorchStreamWriter writer(path.string());
  writer.writeRecord("data.pkl", bytes.data(), bytes.size());
  writer.writeRecord("data/0", storage.data(), storage.size());
  writer.writeEndOfFile();
  const SafetensorsReader tensors = open_tensors(path);
  for (const auto& [name, entry] : tensors.entries())
    require(tensors.read(name).sizes().vec() == entry.shape, "a tensor has another shape");
}

/// A line with the labels' file, and then the images' file.
void idx_files(const std::string& bytes) {
  const auto [labels, images] = split_line(bytes);
  file_with(labels, "mnist/t10k-labels-idx1-ubyte");
  hub::read_dataset_folder(file_with(images, "mnist/t10k-images-idx3-ubyte").parent_path(), {});
}

/// With one record's pixels at the end, so that a short input can be valid.
void cifar_file(const std::string& bytes) {
  const std::string pixels(size_t{3} * 32 * 32, 'p');
  hub::read_dataset_folder(file_with(bytes + pixels, "cifar/test_batch.bin").parent_path(), {});
}

void gzip_file(const std::string& bytes) { hub::read_archive(file_with(bytes, "one.gz")); }

void tar_file(const std::string& bytes) { hub::read_archive(file_with(bytes, "many.tar.gz")); }

void tensor_file(const std::string& bytes) {
  DataModule::from_safetensors(file_with(bytes), {"x"}, 2);
}

}  // namespace
}  // namespace torchsmash::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace torchsmash::fuzz;
  return run(data, size,
             {pickle, idx_files, cifar_file, gzip_file, tar_file, tensor_file, archived_pickle});
}
