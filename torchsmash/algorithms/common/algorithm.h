#pragma once

#include <nlohmann/json.hpp>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/algorithms/common/option_list.h"
#include "torchsmash/algorithms/common/weight_rows.h"
#include "torchsmash/algorithms/common/weight_work.h"
#include "torchsmash/base/progress.h"
#include "torchsmash/model/model.h"

namespace torchsmash {

class SmashConfig;
struct PassContext;

/// Chooses what stays of the weights that it was made for. It gets all their rows, once, in order.
class Pruner {
 public:
  virtual ~Pruner() = default;

  /// Rows come in multiples of this, but for a weight's last ones.
  virtual int64_t row_multiple() const = 0;

  /// `values` are the rows of `weight` from `first` on. Gives a flag for each element.
  virtual at::Tensor keep(const WeightRows& weight, int64_t first, const at::Tensor& values) = 0;
};

/// What a per-weight algorithm does. A weight goes through at most one algorithm of each stage.
enum class Stage {
  kNone,       ///< For a whole-model algorithm.
  kThreshold,  ///< Activation sparsity.
  kPrune,
  kScale,   ///< Per-channel scales of the inputs, as in AWQ.
  kRotate,  ///< A rotation of the inputs and the weight.
  kQuantize,
  kFactor,  ///< Low-rank factors.
  kRange,   ///< Static quantization of the inputs.
};

/// What an algorithm needs of the calibration data.
enum class Needs {
  kNothing,
  kInputs,     ///< A layer's inputs, from the compressed layers before it.
  kReference,  ///< Its inputs in the float model too.
};

/// When a whole-model algorithm runs. The per-weight ones run between `kResize` and `kRecover`.
enum class Phase {
  kRewrite,  ///< It changes the graph, before the layers are found.
  kResize,   ///< It gives tensors new values or shapes.
  /// It searches for a plan, and runs the per-weight algorithms itself. It is left out if the
  /// config has a plan.
  kPlan,
  kRecover,  ///< It improves the compressed weights, and may train on the data.
  kServe,    ///< It changes only how the returned model is called.
};

/// A whole-model algorithm. It sets `rewrite` in `kRewrite`, `serve` in `kServe`, and `run` in the
/// phases between them, which run in one process only. Its other functions may be null.
struct Pass {
  Phase phase = Phase::kResize;
  bool saves_only_time = false;    ///< It is not meant to make the file smaller.
  std::string without_graph = {};  ///< Advice for a model that has no graph to rewrite.

  /// Completes the config, and throws for algorithms that it cannot run with.
  std::function<void(SmashConfig&)> resolve = {};
  /// Takes a copy of the graph, whose tensors it must not change.
  std::function<Model(const Model& copy, OptionValues)> rewrite = {};
  /// Runs before the layers are found, so that a fault shows ahead of the long work.
  std::function<void(const Model& copy, const SmashConfig&)> prepare = {};
  std::function<void(const PassContext&, OptionValues)> run = {};
  /// Sets up the model that `smash` returns.
  std::function<void(Model&, OptionValues)> serve = {};
};

/// A per-weight algorithm has a `stage`, and `apply` or `make_pruner`. A whole-model one has a
/// `pass`.
struct Algorithm {
  std::string name;
  std::string summary = {};
  Stage stage = Stage::kNone;
  std::vector<Option> options = {};  ///< From `options_of`.

  /// Adds what the given options imply, and refuses those that contradict each other. May be null.
  std::function<void(nlohmann::json& given)> imply = {};

  /// Null if it needs no data.
  std::function<Needs(OptionValues)> needs = {};

  /// Set if it writes integer codes, for `WeightWork::quantization`. At a stage before `kQuantize`,
  /// it applies to the weights that have no other quantizer.
  std::function<Quantization(OptionValues)> quantization = {};

  /// The option that may name a file from `collect`, for `WeightWork::collected`.
  std::string file_option = {};

  /// It leaves embeddings alone, and the output layer too unless `include` is given.
  bool takes_inner_layers_only = false;
  bool takes_target_modules = true;

  /// Otherwise, in a checkpoint, `apply` gets a large weight a block of rows at a time.
  /// `register_algorithm` sets it.
  bool takes_all_rows = false;

  std::function<void(WeightWork&, OptionValues)> apply = {};
  std::function<std::unique_ptr<Pruner>(const std::vector<const WeightRows*>&, OptionValues,
                                        const ProgressCallback&)>
      make_pruner = {};
  std::optional<Pass> pass = {};
};

inline Needs needs_of(const Algorithm& algorithm, OptionValues options) {
  return algorithm.needs == nullptr ? Needs::kNothing : algorithm.needs(options);
}

/// Whether it takes only weights that a quantizer takes too.
inline bool serves_quantizer(const Algorithm& algorithm) {
  return algorithm.stage == Stage::kRotate || algorithm.stage == Stage::kRange;
}

/// `Algorithm::needs` for an algorithm that always calibrates.
inline Needs needs_inputs(OptionValues /*options*/) { return Needs::kInputs; }

}  // namespace torchsmash
