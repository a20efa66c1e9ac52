// Data and processors from files, folders and names.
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
  int64_t batch_size = 32;  ///< Text has one window in a batch.

  /// Of each set but text, evenly spread.
  std::optional<int64_t> max_samples = {};

  /// For images and sound. Without one, images are floats from 0 to 1, and sound is its samples.
  std::shared_ptr<const Processor> processor = nullptr;

  std::shared_ptr<const Tokenizer> tokenizer = nullptr;  ///< For text.
  TextOptions text = {};

  std::vector<std::string> input_names = {};  ///< For a safetensors file.
  ProgressCallback progress = {};
};

/// `source` is a text or safetensors file; a folder of JPEG and PNG or of WAV files; the name
/// `WikiText`, `MNIST`, `FashionMNIST` or `CIFAR10`, which is downloaded once; or a folder with the
/// files of one of those.
DataModule load_data(const std::string& source, const DataOptions& options = {});

/// Builds an image processor, or Whisper's, from transformers' `preprocessor_config.json` or timm's
/// `config.json`. `source` is that file, or a model's id or folder.
///
/// The first takes uint8 images [samples, 1 or 3, height, width]. The second takes float sound
/// [samples, time], and maybe its rate in Hz as a second tensor.
std::shared_ptr<const Processor> load_processor(const std::string& source,
                                                const ProgressCallback& progress = {});

/// The processor that was saved with the model, or null.
std::shared_ptr<const Processor> processor_of(const Model& model);

}  // namespace torchsmash::hub
