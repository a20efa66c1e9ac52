// How `eval` handles the outputs of a TorchScript model, which may have any structure.
#pragma once

#include "torchsmash/cli/inputs.h"

namespace torchsmash::cli {

enum class OutputKind { kValues, kClasses, kClassScores, kTokenScores };

struct ScriptOutputs {
  OutputKind kind = OutputKind::kTokenScores;  ///< The kind of the output that is scored.
  /// The paths of the other float tensors in the output. It is empty if one output was selected.
  std::vector<std::string> others;
};

/// Calls the first model twice on the first batch, and warns if the results differ. It uses a copy,
/// because the model's own first call is timed later. For a language model it returns the defaults.
ScriptOutputs try_first_model(const EvalArguments& arguments, const DataModule& data,
                              const Common& common);

/// Adds the SQNR of each unscored output to the results of later models, on a subset of batches.
class OtherOutputs {
 public:
  OtherOutputs(const std::vector<std::string>& paths, const DataModule& data);

  /// Call this for each model in order. An output that is missing or cannot be scored gets a
  /// warning.
  void add_to(Evaluation& evaluation, Model model);

 private:
  std::vector<std::pair<std::string, EvaluationAgent>> agents_;
};

}  // namespace torchsmash::cli
