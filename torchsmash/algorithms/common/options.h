// The typed options of each algorithm, for `SmashConfig::add`. What is unset takes its default.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/algorithms/common/option_list.h"
#include "torchsmash/base/target_modules.h"
#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

/// `compile`: freezes TorchScript, folds batch norms into the layers before them, and drops
/// dropout.
struct Compile {
  static constexpr const char* kName = "compile";

  bool cuda_graph = false;  ///< The model that `smash` returns has `use_cuda_graphs` on.

  void declare(OptionList& list);
};

/// `half`: stores weights as 16-bit floats. The model's inputs and outputs keep their type.
struct Half {
  static constexpr const char* kName = "half";
  enum class Type { kFloat16, kBFloat16 };

  Type dtype = Type::kFloat16;
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// Whether each weight loses the same share, or all are ranked together.
enum class Scope { kLayer, kGlobal };

/// `magnitude`: prunes the smallest weights. Needs no data.
struct Magnitude {
  static constexpr const char* kName = "magnitude";

  std::optional<double> sparsity = {};  ///< The share to prune, 0 to 1; by default a half.
  Scope scope = Scope::kLayer;
  std::array<int64_t, 2> block = {1, 1};  ///< Outputs and inputs that are pruned together.
  NmPattern pattern = {};                 ///< Such as {2, 4}, which settles all of the above.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `random`: prunes by chance, as a baseline. Its options are those of `Magnitude`, and a seed.
struct Random {
  static constexpr const char* kName = "random";

  std::optional<double> sparsity = {};
  Scope scope = Scope::kLayer;
  std::array<int64_t, 2> block = {1, 1};
  NmPattern pattern = {};
  int64_t seed = 0;
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `rtn`: rounds each weight to the nearest level of its group. Needs no data.
struct Rtn {
  static constexpr const char* kName = "rtn";
  static constexpr int64_t kWholeRow = std::numeric_limits<int64_t>::max();
  enum class Codebook { kNone, kNf4, kIq4Nl };
  enum class Format { kNone, kQ4_0, kQ8_0 };

  std::optional<int> bits = {};            ///< 2 to 8; by default 4.
  std::optional<int64_t> group_size = {};  ///< Weights that share a scale; by default 32.
  bool symmetric = true;                   ///< False adds a zero point to each group.
  bool offset = false;                     ///< True adds a float offset instead.
  Codebook codebook = Codebook::kNone;     ///< Uneven levels for 4 bits.
  Format format = Format::kNone;           ///< ggml's format, which settles all of the above.
  Activations activations = Activations::kInt8;
  std::optional<int> head_bits = {};  ///< For a language model's output layer; by default 8.
  bool clip = false;                  ///< Searches for each group's best range.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `hqq`: rounds with a float offset for each group, fitted robustly. Needs no data.
struct Hqq {
  static constexpr const char* kName = "hqq";

  std::optional<int> bits = {};
  std::optional<int64_t> group_size = {};  ///< By default 64.
  Activations activations = Activations::kInt8;
  std::optional<int> head_bits = {};
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `gptq`: lets a layer's other weights make up for each rounding error. The format is as in `Rtn`.
struct Gptq {
  static constexpr const char* kName = "gptq";

  std::optional<int> bits = {};
  std::optional<int64_t> group_size = {};
  bool symmetric = true;
  bool offset = false;
  Rtn::Codebook codebook = Rtn::Codebook::kNone;
  Rtn::Format format = Rtn::Format::kNone;
  Activations activations = Activations::kInt8;
  std::optional<int> head_bits = {};
  bool act_order = true;               ///< Rounds the columns with the largest inputs first.
  std::optional<double> damping = {};  ///< By default 0.01.
  bool drift = false;                  ///< Also corrects the errors of earlier layers.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `awq`: scales large inputs down and their weights up. It rounds as `Rtn` with `clip` does,
/// unless another quantizer takes the weight.
struct Awq {
  static constexpr const char* kName = "awq";

  std::optional<int> bits = {};
  std::optional<int64_t> group_size = {};
  bool symmetric = true;
  bool offset = false;
  Rtn::Codebook codebook = Rtn::Codebook::kNone;
  Rtn::Format format = Rtn::Format::kNone;
  Activations activations = Activations::kInt8;
  std::optional<int> head_bits = {};
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `smoothquant`: moves the inputs' outliers into the weights. It rounds as `Rtn` does, by default
/// to 8 bits, unless another quantizer takes the weight.
struct SmoothQuant {
  static constexpr const char* kName = "smoothquant";

  std::optional<int> bits = {};
  std::optional<int64_t> group_size = {};
  bool symmetric = true;
  bool offset = false;
  Rtn::Codebook codebook = Rtn::Codebook::kNone;
  Rtn::Format format = Rtn::Format::kNone;
  Activations activations = Activations::kInt8;
  std::optional<int> head_bits = {};
  std::optional<double> alpha = {};  ///< How much the weights take over; by default 0.5.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `hadamard`: rotates weights and inputs ahead of a quantizer. Needs no data.
struct Hadamard {
  static constexpr const char* kName = "hadamard";

  std::optional<int64_t> block = {};  ///< The most channels that mix; by default 128.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `static_activations`: rounds the inputs of quantized layers to a calibrated range.
struct StaticActivations {
  static constexpr const char* kName = "static_activations";
  enum class Method { kMax, kPercentile, kMse };

  std::optional<int> bits = {};              ///< 2 to 8; by default 8.
  std::optional<Method> method = {};         ///< By default `kMse`.
  std::optional<double> percentile = {};     ///< By default 99.99.
  std::optional<bool> bias_correction = {};  ///< By default on, unless `maxima` is given.
  std::filesystem::path maxima = {};         ///< A file from `collect`, in place of data.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `wanda`: prunes the weights whose products with their inputs are smallest.
struct Wanda {
  static constexpr const char* kName = "wanda";

  std::optional<double> sparsity = {};  ///< Of each row; by default a half.
  NmPattern pattern = {};
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `sparsegpt`: lets a layer's other weights make up for the pruned ones.
struct SparseGpt {
  static constexpr const char* kName = "sparsegpt";

  std::optional<double> sparsity = {};
  NmPattern pattern = {};
  std::optional<double> damping = {};  ///< This and `drift` are as in `Gptq`.
  bool drift = false;
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `activation_sparsity`: zeroes a layer's small inputs at run time.
struct ActivationSparsity {
  static constexpr const char* kName = "activation_sparsity";

  std::optional<double> sparsity = {};    ///< By default a half.
  std::filesystem::path thresholds = {};  ///< A file from `collect`, in place of data.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `structured`: removes whole channels and neurons, so that the tensors themselves get smaller.
/// `target_modules` chooses the layers whose outputs go.
struct Structured {
  static constexpr const char* kName = "structured";
  enum class Importance { kMagnitude, kTaylor };

  std::optional<double> sparsity = {};  ///< The share of each layer's channels; by default 0.25.
  std::optional<double> macs = {};      ///< Instead, the share of the model's multiplications.
  Importance importance = Importance::kMagnitude;
  bool repair = true;                    ///< With data, fits the next layers to what stays.
  std::optional<int64_t> multiple = {};  ///< Of the channels that stay; by default up to 32.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `low_rank`: two thin factors that replace a weight or, after a pruner or a quantizer, correct
/// it.
struct LowRank {
  static constexpr const char* kName = "low_rank";

  std::optional<int64_t> rank = {};  ///< For a correction, by default 16.
  std::optional<double> share =
      {};  ///< Instead, of the weight's elements; alone, by default a half.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `distill`: trains the compressed model to give the original's outputs. Needs no labels.
struct Distill {
  static constexpr const char* kName = "distill";
  enum class Train { kAuto, kScales, kAdapters, kWeights };
  enum class Loss { kAuto, kKl, kError };

  Train train = Train::kAuto;                ///< Norms and biases are trained in any case.
  std::optional<int64_t> steps = {};         ///< Of one batch each; by default 128.
  std::optional<double> learning_rate = {};  ///< Relative to each tensor's size.
  std::optional<int64_t> rank = {};          ///< Of the adapters; by default 16.
  Loss loss = Loss::kAuto;  ///< By default `kKl` for class scores, and else `kError`.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `step_cache`: makes TorchScript reuse the outputs of the modules that `target_modules` names.
/// For a module tree there is `StepCache`.
struct StepCaching {
  static constexpr const char* kName = "step_cache";

  std::optional<int64_t> interval = {};  ///< They run in one call of so many; by default 3.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `batcher`: the model that `smash` returns has `use_batcher` on, with these `BatcherOptions`.
struct Batching {
  static constexpr const char* kName = "batcher";

  std::optional<int64_t> max_batch = {};
  std::optional<double> max_wait = {};
  bool pad = false;

  void declare(OptionList& list);
};

/// `mixed_precision`: the best model within all the budgets that are set. Sizes are in bytes. Its
/// other options are set by name, as in `config["mixed_precision.sparsity"] = "none/2:4"`.
struct MixedPrecision {
  static constexpr const char* kName = "mixed_precision";

  std::optional<double> max_size = {};  ///< Of the saved file.
  std::string max_drop = {};            ///< Such as "accuracy=1%"; then the smallest such model.
  std::optional<double> max_weights = {};
  std::optional<double> max_activation = {};
  std::optional<double> max_peak = {};
  std::optional<double> max_total = {};
  std::optional<double> max_bops = {};
  std::optional<double> max_latency = {};  ///< In milliseconds.
  std::vector<int> bits = {};              ///< To choose from.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

}  // namespace torchsmash
