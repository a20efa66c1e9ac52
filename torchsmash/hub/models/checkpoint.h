#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <string>
#include <vector>

#include "torchsmash/data/tokenizer.h"
#include "torchsmash/hub/download/repository.h"
#include "torchsmash/hub/models/load_options.h"
#include "torchsmash/hub/models/settings.h"
#include "torchsmash/io/model_file.h"
#include "torchsmash/model/model.h"

namespace torchsmash::hub {

/// A model's files, in a repository or among the attachments of a torchsmash file. Those that were
/// asked for become the loaded model's attachments.
class Checkpoint {
 public:
  Checkpoint(const std::string& source, const ProgressCallback& progress);

  /// Returns null if the model has no such file.
  const std::string* find(const std::string& name);

  /// Finds an optional file. It also returns null if an offline cache knows nothing of the file.
  const std::string* find_optional(const std::string& name);

  const std::string& require(const std::string& name);

  void replace(const std::string& name, std::string text) { attachments_[name] = std::move(text); }
  const Attachments& attachments() const { return attachments_; }

  Settings settings(const std::string& name);

  /// Also finds the files that only a chat or an export needs.
  std::shared_ptr<const Tokenizer> tokenizer();

  struct Loaded {
    int64_t file_bytes = 0;
    double milliseconds = 0;  ///< It does not count downloads.
  };

  /// Loads the weights of a new network, and gives its model its name and attachments. Without a
  /// dtype, it uses the type that the files' floats share, or else float32. The weights whose names
  /// end in `rms_norm_tensor` may keep a type of their own.
  Loaded load_into(Model& model, const LoadOptions& options,
                   const std::string& rms_norm_tensor = "");

  /// Whether it is a torchsmash file with quantized weights.
  bool is_quantized() const;

 private:
  std::string source_;
  std::unique_ptr<Repository> repository_;
  std::vector<ModelFile> files_;
  Attachments attachments_;
};

/// Throws unless a model can be loaded with these options.
void check_options(const LoadOptions& options);

}  // namespace torchsmash::hub
