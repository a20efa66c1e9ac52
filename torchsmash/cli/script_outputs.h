// What `eval` does about the outputs of TorchScript, which may be anything.
#pragma once

#include "torchsmash/cli/inputs.h"

namespace torchsmash::cli {

enum class OutputKind { kValues, kClasses, kClassScores, kTokenScores };

struct ScriptOutputs {
  OutputKind kind = OutputKind::kTokenScores;  ///< Of the one that is scored.
  std::vector<std::string>
      others;  ///< The paths of the other float tensors, unless one was selected.
};

/// Calls a copy of the first model, whose own first call is to be timed, twice on the first batch.
/// Warns if the results differ. Finds nothing for a language model.
ScriptOutputs try_first_model(const EvalArguments& arguments, const DataModule& data,
                              const Common& common);

/// Gives later models the SQNR of each of the other outputs, on some of the batches.
class OtherOutputs {
 public:
  OtherOutputs(const std::vector<std::string>& paths, const DataModule& data);

  /// For each model in turn. An output that it lacks, or that cannot be scored, gets a warning.
  void add_to(Evaluation& evaluation, Model model);

 private:
  std::vector<std::pair<std::string, EvaluationAgent>> agents_;
};

}  // namespace torchsmash::cli
