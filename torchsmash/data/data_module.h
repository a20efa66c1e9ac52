#pragma once

#include <ATen/core/Tensor.h>
#include <nlohmann/json.hpp>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "torchsmash/data/batch.h"
#include "torchsmash/data/processor.h"
#include "torchsmash/data/tokenizer.h"

namespace torchsmash {

/// The protocol key for the number of class names that were numbered in sorted order. A model must
/// match it.
inline constexpr const char* kNamedClassesKey = "named_classes";

struct TextOptions {
  int64_t context = 512;              ///< The context length, in tokens.
  std::optional<int64_t> max_tokens;  ///< Use only the start of the text.
};

/// A data set of batches in a fixed order, which copies share. After `from_splits` the batches are
/// the test set, and the module also carries a training and a validation set.
class DataModule {
 public:
  DataModule() = default;

  /// `protocol` records how the batches were made. Metrics report it with their results.
  explicit DataModule(std::vector<Batch> batches,
                      nlohmann::json protocol = nlohmann::json::object());

  static DataModule from_tensors(const at::Tensor& inputs, const at::Tensor& labels = {},
                                 int64_t batch_size = 32);

  /// Reads batches lazily. `read` must return the same batch for an index every time.
  static DataModule from_callback(int64_t batches, std::function<Batch(int64_t)> read,
                                  nlohmann::json protocol = nlohmann::json::object());

  /// Reads samples, which have no batch axis, lazily and repeatably. A processor receives each
  /// sample as a batch of one, before collation.
  static DataModule from_samples(int64_t samples, std::function<Batch(int64_t)> read,
                                 int64_t batch_size = 32, Collate collate = "stack",
                                 nlohmann::json protocol = nlohmann::json::object());

  /// Wraps a `torch::data` dataset of known size, with or without transforms.
  template <typename Dataset>
  static DataModule from_dataset(Dataset dataset, int64_t batch_size = 32,
                                 Collate collate = "stack") {
    const auto shared = std::make_shared<Dataset>(std::move(dataset));
    const auto read = [shared](int64_t index) {
      const auto place = static_cast<size_t>(index);
      return detail::sample_of(shared->get_batch(c10::ArrayRef<size_t>(&place, 1)));
    };
    return from_samples(static_cast<int64_t>(shared->size().value_or(0)), read, batch_size,
                        std::move(collate));
  }

  /// `train` and `validation` may be empty.
  static DataModule from_splits(const DataModule& train, const DataModule& validation,
                                const DataModule& test);

  /// Reads samples along the first axis of a file's tensors. The inputs are named `input`, or
  /// `input.0`, `input.1` and so on, or as in `input_names`. The optional labels are named `label`.
  static DataModule from_safetensors(const std::filesystem::path& path,
                                     const std::vector<std::string>& input_names = {},
                                     int64_t batch_size = 1);

  /// Splits the tokens into non-overlapping context windows, one per batch, with no start token
  /// added. Each token's label is the next one in its window. A short last window is kept.
  static DataModule from_tokens(const std::vector<int64_t>& tokens,
                                const TextOptions& options = {});
  static DataModule from_text(std::string_view text, const Tokenizer& tokenizer,
                              const TextOptions& options = {});

  /// Reads plain text, or JSON lines whose `text` fields are joined by blank lines.
  static DataModule from_text_file(const std::filesystem::path& path, const Tokenizer& tokenizer,
                                   const TextOptions& options = {});

  /// These return an empty module if the split does not exist.
  DataModule train() const { return others_ == nullptr ? DataModule() : (*others_)[0]; }
  DataModule validation() const { return others_ == nullptr ? DataModule() : (*others_)[1]; }

  /// Returns the test split alone, which evaluation reads.
  DataModule test() const;

  /// Returns the calibration data that `smash` and `collect` read: the validation set, or else the
  /// training set, or else this module.
  DataModule for_calibration() const;

  /// Returns a copy whose inputs go through `processor` as batches are read. It replaces any
  /// earlier processor.
  DataModule with_processor(std::shared_ptr<const Processor> processor) const;

  /// Returns a copy in which positions with this label are not scored, like `kIgnoredLabel`.
  DataModule ignoring_label(int64_t label) const;

  /// Subsamples each split to at most `batches` evenly spaced batches, starting with the first.
  DataModule spread(int64_t batches) const;

  /// The number of batches.
  int64_t size() const { return size_; }
  bool empty() const { return size() == 0; }

  /// Returns a batch with copies of the inputs, so that a model may overwrite them.
  Batch batch(int64_t index) const;

  const nlohmann::json& protocol() const { return protocol_; }

 private:
  using Reader = std::function<Batch(int64_t, const Processor*)>;

  DataModule(int64_t size, Reader read, nlohmann::json protocol);
  void change_others(const std::function<DataModule(const DataModule&)>& change);

  int64_t size_ = 0;
  std::shared_ptr<const Reader> read_;
  std::shared_ptr<const std::vector<DataModule>> others_;  ///< Training, then validation.
  std::shared_ptr<const Processor> processor_;
  nlohmann::json protocol_ = nlohmann::json::object();
};

}  // namespace torchsmash
