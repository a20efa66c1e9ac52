#pragma once

#include <ATen/core/Tensor.h>
#include <nlohmann/json.hpp>

#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "torchsmash/data/processor.h"
#include "torchsmash/data/tokenizer.h"

namespace torchsmash {

/// A label that is not scored, as in PyTorch's losses.
inline constexpr int64_t kIgnoredLabel = -100;

/// The arguments of one call, and the right answers. Samples run along the first axis.
struct Batch {
  std::vector<at::Tensor> inputs;
  at::Tensor labels;  ///< May be undefined.
};

struct TextOptions {
  int64_t context = 512;              ///< Tokens in a window.
  std::optional<int64_t> max_tokens;  ///< Use only the start of the text.
};

/// Batches in a fixed order. Copies share them.
class DataModule {
 public:
  DataModule() = default;

  /// `protocol` says how the batches were made; metrics repeat it beside their results.
  explicit DataModule(std::vector<Batch> batches,
                      nlohmann::json protocol = nlohmann::json::object());

  static DataModule from_tensors(const at::Tensor& inputs, const at::Tensor& labels = {},
                                 int64_t batch_size = 32);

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
  static DataModule from_text_file(const std::filesystem::path& path, const Tokenizer& tokenizer,
                                   const TextOptions& options = {});

  /// The same data, whose inputs go through `processor`, and no earlier one, as batches are read.
  DataModule with_processor(std::shared_ptr<const Processor> processor) const;

  /// At most `batches` of the batches, evenly spread from the first on.
  DataModule spread(int64_t batches) const;

  /// The number of batches.
  int64_t size() const { return batches_ == nullptr ? 0 : std::ssize(*batches_); }
  bool empty() const { return size() == 0; }

  /// With copies of the inputs, which a model may overwrite.
  Batch batch(int64_t index) const;

  const nlohmann::json& protocol() const { return protocol_; }

 private:
  std::shared_ptr<const std::vector<Batch>> batches_;
  std::shared_ptr<const Processor> processor_;
  nlohmann::json protocol_ = nlohmann::json::object();
};

}  // namespace torchsmash
