#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/hub/data/sources.h"
#include "torchsmash/hub/download/repository.h"

namespace torchsmash::hub {
namespace {

namespace fs = std::filesystem;

/// Scales images to [0, 1] and passes audio through. It is used when no processor is given.
class PlainProcessor final : public Processor {
 public:
  std::vector<at::Tensor> process(const std::vector<at::Tensor>& raw) const override {
    return {raw[0].is_floating_point() ? raw[0] : raw[0].to(at::kFloat) / 255};
  }
};

DataModule read_data_file(const fs::path& path, const DataOptions& options) {
  if (!is_tensor_file(path)) {
    if (options.tokenizer == nullptr)
      fail(
          "'{}' is not a safetensors file, and text needs a model with a tokenizer; "
          "python -m torchsmash_tools.export stores one in a .pt2",
          path.string());
    return DataModule::from_text_file(path, *options.tokenizer, options.text);
  }
  if (!options.max_samples)
    return DataModule::from_safetensors(path, options.input_names, options.batch_size);
  const DataModule all = DataModule::from_safetensors(path, options.input_names, 1);
  const auto read = [chosen = all.spread(*options.max_samples)](int64_t index) {
    Batch sample = chosen.batch(index);
    for (at::Tensor& input : sample.inputs) input = input.defined() ? input[0] : input;
    if (sample.labels.defined()) sample.labels = sample.labels[0];
    return sample;
  };
  return DataModule::from_samples(std::min(all.size(), *options.max_samples), read,
                                  options.batch_size, "stack",
                                  {{"evenly_spread_over", all.size()}});
}

}  // namespace

// A safetensors file starts with a 64-bit length, whose last two bytes are zero, and then JSON.
// Text never has two zero bytes in a row.
bool is_tensor_file(const fs::path& path) {
  return is_file(path) && InputFile(path).start(9).ends_with(std::string_view("\0\0{", 3));
}

DataModule from_raw_samples(int64_t count, std::function<Batch(int64_t)> read,
                            const DataOptions& options, nlohmann::json protocol) {
  const int64_t kept = std::min(count, options.max_samples.value_or(count));
  if (kept < count) protocol["evenly_spread_over"] = count;
  protocol["processor"] = options.processor != nullptr;
  const auto spread = [=, read = std::move(read)](int64_t index) {
    return read(index * count / kept);
  };
  return DataModule::from_samples(kept, spread, options.batch_size, "stack", std::move(protocol))
      .with_processor(options.processor ? options.processor : std::make_shared<PlainProcessor>());
}

DataModule load_data(const std::string& source, const DataOptions& options) {
  if (options.max_samples.value_or(1) < 1)
    fail("max_samples must be at least 1, not {}", *options.max_samples);
  std::error_code absent;
  const bool exists = fs::exists(source, absent);
  if (exists && !fs::is_directory(source, absent)) return read_data_file(source, options);
  try {
    const fs::path folder = exists ? fs::path(source) : fetch_dataset(source, options.progress);
    std::optional<DataModule> dataset = read_dataset_folder(folder, options);
    return dataset ? *std::move(dataset) : read_media_folder(folder, options);
  } catch (const fs::filesystem_error& error) {
    fail("cannot read '{}': {}", error.path1().empty() ? source : error.path1().string(),
         error.code().message());
  }
}

}  // namespace torchsmash::hub
