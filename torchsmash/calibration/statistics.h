// Observes the inputs of a model's layers, with no change to the model's code.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "torchsmash/base/progress.h"
#include "torchsmash/base/target_modules.h"
#include "torchsmash/data/data_module.h"
#include "torchsmash/distributed/processes.h"
#include "torchsmash/model/model.h"

namespace torchsmash {

/// While it exists, reports the input of each matmul or convolution with one of the model's
/// weights. Observers of one model must be destroyed in reverse order, and before any `smash`.
class InputObserver {
 public:
  /// `layer` is the module's path, or the weight's name if that is not `weight`. `input` has its
  /// channels last, after any thresholds of `activation_sparsity`. Calls never overlap.
  using Callback = std::function<void(const std::string& layer, const at::Tensor& input)>;

  InputObserver(const Model& model, Callback callback, const TargetModules& targets = {});
  InputObserver(const InputObserver&) = delete;
  InputObserver& operator=(const InputObserver&) = delete;
  ~InputObserver();

  /// A module tree is observed however it is called, but TorchScript only through this model.
  const Model& model() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

enum class Statistic {
  kMax,        ///< The largest magnitude.
  kThreshold,  ///< The magnitude that `target_sparsity` of all inputs lie below.
  kSparsity,   ///< The fraction of zeros.
};

struct CollectOptions {
  Statistic statistic = Statistic::kMax;
  double target_sparsity = 0.5;
  bool per_channel = false;
  TargetModules target_modules = {};
  Processes processes = {};  ///< These processes split the batches among them.
};

struct Statistics {
  struct Entry {
    std::string layer;
    std::vector<float> values;  ///< One, or one for each channel.
  };

  std::vector<Entry> entries;  ///< In the order in which the layers first ran.
  bool per_channel = false;
  std::vector<std::string> warnings;

  const std::vector<float>& operator[](const std::string& layer) const;

  /// Returns one flat JSON object in MNN's format, with a number for each layer, or a list if
  /// `per_channel`.
  std::string to_json_text() const;
  void save(const std::filesystem::path& path) const;
};

/// Computes a statistic over all batches, in constant memory. Thresholds are exact, which takes two
/// passes over the data, or four with `per_channel`. The model is not changed.
Statistics collect(const Model& model, const DataModule& data, const CollectOptions& options = {},
                   const ProgressCallback& progress = {});

}  // namespace torchsmash
