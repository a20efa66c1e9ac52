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

/// Chooses which elements to keep in the weights that it was made for. It receives all their rows
/// exactly once, in order.
class Pruner {
 public:
  virtual ~Pruner() = default;

  /// Rows arrive in multiples of this number, except for a weight's last block.
  virtual int64_t row_multiple() const = 0;

  /// `values` are the rows of `weight` from `first` on. Returns a mask that is true for each
  /// element to keep.
  virtual at::Tensor keep(const WeightRows& weight, int64_t first, const at::Tensor& values) = 0;
};

/// The kind of work that a per-weight algorithm does. A weight goes through at most one algorithm
/// of each stage.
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

/// The calibration data that an algorithm needs.
enum class Needs {
  kNothing,
  kInputs,     ///< A layer's inputs, from the compressed layers before it.
  kReference,  ///< Those inputs, and the layer's inputs in the float model.
};

/// The point at which a whole-model algorithm runs. The per-weight algorithms run between `kResize`
/// and `kRecover`.
enum class Phase {
  kRewrite,  ///< It changes the graph, before the layers are found.
  kResize,   ///< It gives tensors new values or shapes.
  /// It searches for a mixed-precision plan, and runs the per-weight algorithms itself. It is
  /// skipped if the config already has a plan.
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
  /// Rewrites a copy of the graph. It must not change the copy's tensors.
  std::function<Model(const Model& copy, OptionValues)> rewrite = {};
  /// Runs before the layers are found, so that errors are reported before the slow work starts.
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

  /// Adds the options that the given ones imply, and throws for contradictory ones. May be null.
  std::function<void(nlohmann::json& given)> imply = {};

  /// Tells which calibration data the algorithm needs. Null means none.
  std::function<Needs(OptionValues)> needs = {};

  /// Tells whether its calibration inputs are to be weighted by gradients. Null means no.
  std::function<bool(OptionValues)> is_loss_aware = {};

  /// Is set by algorithms that write integer codes, and fills `WeightWork::quantization`. At a
  /// stage before `kQuantize`, it applies to the weights that have no other quantizer.
  std::function<Quantization(OptionValues)> quantization = {};

  /// The option that may name a file from `collect`, which fills `WeightWork::collected`.
  std::string file_option = {};

  /// If true, the algorithm skips embeddings, and also the output layer unless `include` is given.
  bool takes_inner_layers_only = false;
  bool takes_target_modules = true;

  /// If false, `apply` receives a large weight of a checkpoint one block of rows at a time.
  /// `register_algorithm` sets it to true.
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

/// Returns whether the algorithm applies only to weights that also have a quantizer.
inline bool serves_quantizer(const Algorithm& algorithm) {
  return algorithm.stage == Stage::kRotate || algorithm.stage == Stage::kRange;
}

/// `Algorithm::needs` for an algorithm that always calibrates.
inline Needs needs_inputs(OptionValues /*options*/) { return Needs::kInputs; }

}  // namespace torchsmash
