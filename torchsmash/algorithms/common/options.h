// The typed options of each algorithm, for `SmashConfig::add`. Unset options take their defaults.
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

/// Whether each weight is pruned to the same sparsity, or all are ranked together.
enum class Scope { kLayer, kGlobal };

/// `magnitude`: prunes the smallest weights. Needs no data.
struct Magnitude {
  static constexpr const char* kName = "magnitude";

  std::optional<double> sparsity = {};  ///< The fraction to prune, 0 to 1; by default 0.5.
  Scope scope = Scope::kLayer;
  std::array<int64_t, 2> block = {1, 1};  ///< Outputs and inputs that are pruned together.
  NmPattern pattern = {};  ///< N:M sparsity such as {2, 4}, which determines the above.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `random`: prunes at random, as a baseline. Its options are those of `Magnitude`, and a seed.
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

/// `rtn`: round-to-nearest quantization with a scale for each group. Needs no data.
struct Rtn {
  static constexpr const char* kName = "rtn";
  static constexpr int64_t kWholeRow = std::numeric_limits<int64_t>::max();
  enum class Codebook { kNone, kNf4, kIq4Nl, kTrellis };
  enum class Format { kNone, kQ4_0, kQ8_0 };

  std::optional<int> bits = {};  ///< 2 to 8; by default 4.
  std::optional<int64_t> group_size =
      {};                 ///< Weights that share a scale; by default 32, and for a trellis a row.
  bool symmetric = true;  ///< False adds a zero point to each group.
  bool offset = false;    ///< True adds a float offset instead.
  Codebook codebook = Codebook::kNone;  ///< Non-uniform levels for 4 bits, or a trellis for 2 to 5.
  Format format = Format::kNone;        ///< A ggml format, which determines all of the above.
  Activations activations = Activations::kInt8;
  std::optional<int> head_bits = {};  ///< For a language model's output layer; by default 8.
  bool clip = false;                  ///< Searches for each group's best clipping range.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `hqq`: half-quadratic quantization, which fits a float offset for each group in a way that is
/// robust to outliers. Needs no data.
struct Hqq {
  static constexpr const char* kName = "hqq";

  std::optional<int> bits = {};
  std::optional<int64_t> group_size = {};  ///< By default 64.
  Activations activations = Activations::kInt8;
  std::optional<int> head_bits = {};
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `gptq`: quantizes column by column, and compensates each quantization error in the remaining
/// columns. The format options are as in `Rtn`.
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
  bool act_order = true;               ///< Quantizes the columns with the largest inputs first.
  std::optional<double> damping = {};  ///< By default 0.01, and with `loss_aware` 0.2.
  bool drift = false;                  ///< Also corrects the errors of earlier layers.
  TargetModules target_modules = {};
  bool loss_aware = false;  ///< Weighs tokens and outputs by their effect on the model's output.

  void declare(OptionList& list);
};

/// `awq`: activation-aware quantization, which scales large inputs down and their weights up. It
/// quantizes as `Rtn` with `clip` does, unless the weight has another quantizer.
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

/// `smoothquant`: migrates activation outliers into the weights. It quantizes as `Rtn` does, by
/// default to 8 bits, unless the weight has another quantizer.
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
  std::optional<double> alpha = {};  ///< The migration strength; by default 0.5.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `hadamard`: rotates weights and inputs ahead of a quantizer. Needs no data.
struct Hadamard {
  static constexpr const char* kName = "hadamard";

  std::optional<int64_t> block = {};  ///< The largest rotation block; by default 128.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `static_activations`: static per-tensor quantization of the inputs of quantized layers, with a
/// calibrated range.
struct StaticActivations {
  static constexpr const char* kName = "static_activations";
  enum class Method { kMax, kPercentile, kMse };

  std::optional<int> bits = {};              ///< 2 to 8; by default 8.
  std::optional<Method> method = {};         ///< By default `kMse`.
  std::optional<double> percentile = {};     ///< By default 99.99.
  std::optional<bool> bias_correction = {};  ///< By default on, unless `maxima` is given.
  std::filesystem::path maxima = {};         ///< A file from `collect`, in place of data.
  TargetModules target_modules = {};
  std::optional<int> min_inputs = {};   ///< A layer that gets fewer stays dynamic; by default 0.
  std::optional<double> headroom = {};  ///< The range is widened by this factor; by default 1.

  void declare(OptionList& list);
};

/// `wanda`: prunes the weights with the smallest magnitude times activation norm.
struct Wanda {
  static constexpr const char* kName = "wanda";

  std::optional<double> sparsity = {};  ///< The fraction of each row; by default 0.5.
  NmPattern pattern = {};
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `sparsegpt`: prunes column by column, and compensates each error in the remaining columns.
struct SparseGpt {
  static constexpr const char* kName = "sparsegpt";

  std::optional<double> sparsity = {};
  NmPattern pattern = {};
  std::optional<double> damping = {};  ///< This, `drift` and `loss_aware` are as in `Gptq`.
  bool drift = false;
  TargetModules target_modules = {};
  bool loss_aware = false;

  void declare(OptionList& list);
};

/// `activation_sparsity`: zeroes a layer's small inputs at run time.
struct ActivationSparsity {
  static constexpr const char* kName = "activation_sparsity";

  std::optional<double> sparsity = {};    ///< By default 0.5.
  std::filesystem::path thresholds = {};  ///< A file from `collect`, in place of data.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `structured`: removes whole channels and neurons, so that the tensors themselves get smaller.
/// `target_modules` chooses the layers whose output channels are removed.
struct Structured {
  static constexpr const char* kName = "structured";
  enum class Importance { kMagnitude, kTaylor };

  std::optional<double> sparsity = {};  ///< The fraction of channels; by default 0.25.
  std::optional<double> macs = {};      ///< Alternatively, the fraction of the model's MACs.
  Importance importance = Importance::kMagnitude;
  bool repair = true;  ///< With data, refits the next layers to the remaining channels.
  /// The remaining channel counts are multiples of this; by default up to 32.
  std::optional<int64_t> multiple = {};
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `low_rank`: two low-rank factors that replace a weight or, after a pruner or a quantizer,
/// correct its error.
struct LowRank {
  static constexpr const char* kName = "low_rank";

  std::optional<int64_t> rank = {};  ///< For a correction, by default 16.
  /// Alternatively, the factors' size as a fraction of the weight's. For a replacement, the
  /// default is 0.5.
  std::optional<double> share = {};
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `distill`: knowledge distillation, which trains the compressed model to reproduce the original's
/// outputs. Needs no labels.
struct Distill {
  static constexpr const char* kName = "distill";
  enum class Train { kAuto, kScales, kAdapters, kWeights };
  enum class Loss { kAuto, kKl, kError };

  Train train = Train::kAuto;                ///< Norms and biases are trained in any case.
  std::optional<int64_t> steps = {};         ///< Each step uses one batch; by default 128.
  std::optional<double> learning_rate = {};  ///< Relative to each tensor's size.
  std::optional<int64_t> rank = {};          ///< The rank of the LoRA adapters; by default 16.
  Loss loss = Loss::kAuto;  ///< By default `kKl` for class scores, and else `kError`.
  TargetModules target_modules = {};

  void declare(OptionList& list);
};

/// `step_cache`: makes TorchScript reuse the outputs of the modules that `target_modules` names.
/// For a module tree there is `StepCache`.
struct StepCaching {
  static constexpr const char* kName = "step_cache";

  std::optional<int64_t> interval = {};  ///< The modules run once in this many calls; by default 3.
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

/// `mixed_precision`: finds the best model within all the budgets that are set. Sizes are in bytes.
/// Its other options are set by name, as in `config["mixed_precision.sparsity"] = "none/2:4"`.
struct MixedPrecision {
  static constexpr const char* kName = "mixed_precision";

  std::optional<double> max_size = {};  ///< The size of the saved file.
  /// Such as "accuracy=1%"; finds the smallest model that loses no more.
  std::string max_drop = {};
  std::optional<double> max_weights = {};
  std::optional<double> max_activation = {};
  std::optional<double> max_peak = {};
  std::optional<double> max_total = {};
  std::optional<double> max_bops = {};
  std::optional<double> max_latency = {};  ///< In milliseconds.
  std::vector<int> bits = {};              ///< The candidate bit widths.
  TargetModules target_modules = {};
  /// The option `for`: with "gguf" or "vllm", only what that export holds is chosen.
  std::string export_target = {};

  void declare(OptionList& list);
};

}  // namespace torchsmash
