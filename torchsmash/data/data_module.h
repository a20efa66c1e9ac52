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

/// In a protocol: how many class names were numbered in sorted order, which a model must match.
inline constexpr const char* kNamedClassesKey = "named_classes";

struct TextOptions {
  int64_t context = 512;              ///< Tokens in a window.
  std::optional<int64_t> max_tokens;  ///< Use only the start of the text.
};

/// Batches in a fixed order. Copies share them. With `from_splits` they are a test set, beside
/// which stand a training and a validation set.
class DataModule {
 public:
  DataModule() = default;

  /// `protocol` says how the batches were made; metrics repeat it beside their results.
  explicit DataModule(std::vector<Batch> batches,
                      nlohmann::json protocol = nlohmann::json::object());

  static DataModule from_tensors(const at::Tensor& inputs, const at::Tensor& labels = {},
                                 int64_t batch_size = 32);

  /// `read` is asked for a batch whenever that is needed, and must give the same one each time.
  static DataModule from_callback(int64_t batches, std::function<Batch(int64_t)> read,
                                  nlohmann::json protocol = nlohmann::json::object());

  /// Likewise for samples, which have no batch axis. A processor gets each alone, as a batch of
  /// one, before they are collated.
  static DataModule from_samples(int64_t samples, std::function<Batch(int64_t)> read,
                                 int64_t batch_size = 32, Collate collate = "stack",
                                 nlohmann::json protocol = nlohmann::json::object());

  /// A `torch::data` dataset of known size, with or without transforms.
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

  /// Reads samples along the first axis of the tensors `input`, or `input.0`, `input.1` and so on,
  /// or those called as `input_names`, and of `label` if there is one.
  static DataModule from_safetensors(const std::filesystem::path& path,
                                     const std::vector<std::string>& input_names = {},
                                     int64_t batch_size = 1);

  /// Cuts the tokens into windows that do not overlap, one to a batch, with no start token added.
  /// Each token's label is the next one in its window. A short last window is kept.
  static DataModule from_tokens(const std::vector<int64_t>& tokens,
                                const TextOptions& options = {});
  static DataModule from_text(std::string_view text, const Tokenizer& tokenizer,
                              const TextOptions& options = {});

  /// Plain text, or JSON lines, whose `text` fields are joined by blank lines.
  static DataModule from_text_file(const std::filesystem::path& path, const Tokenizer& tokenizer,
                                   const TextOptions& options = {});

  /// Each is empty if there is no such set.
  DataModule train() const { return others_ == nullptr ? DataModule() : (*others_)[0]; }
  DataModule validation() const { return others_ == nullptr ? DataModule() : (*others_)[1]; }

  /// These batches alone. Evaluation reads them.
  DataModule test() const;

  /// What `smash` and `collect` read: the validation set, or else the training set, or else this.
  DataModule for_calibration() const;

  /// The same data, whose inputs go through `processor`, and no earlier one, as batches are read.
  DataModule with_processor(std::shared_ptr<const Processor> processor) const;

  /// The same data, in which positions with this label are not scored, like `kIgnoredLabel`.
  DataModule ignoring_label(int64_t label) const;

  /// At most `batches` of the batches of each set, evenly spread from the first on.
  DataModule spread(int64_t batches) const;

  /// The number of batches.
  int64_t size() const { return size_; }
  bool empty() const { return size() == 0; }

  /// With copies of the inputs, which a model may overwrite.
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
