// Loads datasets and preprocessors from files, folders and names.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/base/progress.h"
#include "torchsmash/data/data_module.h"
#include "torchsmash/model/model.h"

namespace torchsmash::hub {

struct DataOptions {
  int64_t batch_size = 32;  ///< Text ignores this, and has one window in each batch.

  /// Limits each split to this many evenly spaced samples. It does not apply to text.
  std::optional<int64_t> max_samples = {};

  /// Preprocesses images and audio. Without it, images are floats in [0, 1] and audio is the raw
  /// waveform.
  std::shared_ptr<const Processor> processor = nullptr;

  std::shared_ptr<const Tokenizer> tokenizer = nullptr;  ///< Text needs this.
  TextOptions text = {};

  std::vector<std::string> input_names = {};  ///< Names the inputs in a safetensors file.
  ProgressCallback progress = {};
};

/// Loads data. `source` is a text or safetensors file; a folder of JPEG and PNG files or of WAV
/// files; one of the datasets `WikiText`, `MNIST`, `FashionMNIST` and `CIFAR10`, which is
/// downloaded once; or a folder with the files of such a dataset.
DataModule load_data(const std::string& source, const DataOptions& options = {});

/// Builds an image processor, or Whisper's, from transformers' `preprocessor_config.json` or timm's
/// `config.json`. `source` is that file, or a model's id or folder.
///
/// An image processor takes uint8 images [samples, 1 or 3, height, width]. Whisper's takes float
/// audio [samples, time], and optionally its sample rate in Hz as a second tensor.
std::shared_ptr<const Processor> load_processor(const std::string& source,
                                                const ProgressCallback& progress = {});

/// Returns the processor that was saved with the model, or null.
std::shared_ptr<const Processor> processor_of(const Model& model);

/// Returns the tokenizer that was saved with the model, or null.
std::shared_ptr<const Tokenizer> tokenizer_of(const Model& model);

/// Returns the most tokens that an exported text model takes, or `INT64_MAX` if its file does not
/// say.
int64_t max_text_length(const Model& model);

/// Reads text or JSON lines for a `.pt2` or TorchScript model that carries its tokenizer. A model
/// with one input gets windows of tokens. Any other gets each line as a sample, with its special
/// tokens and its mask, padded to `text.context` tokens.
DataModule load_text_for(const Model& model, const std::filesystem::path& path,
                         const DataOptions& options = {});

}  // namespace torchsmash::hub
