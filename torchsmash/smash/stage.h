#pragma once

#include <deque>

#include "torchsmash/algorithms/weight_rows.h"
#include "torchsmash/progress.h"
#include "torchsmash/smash/config.h"
#include "torchsmash/smash/staged.h"
#include "torchsmash/weights/tensor_internals.h"

namespace torchsmash {

enum class Purpose {
  kResult,
  kTrial,  ///< Each layer is calibrated on the float model's inputs, and nothing need be
           ///< compressed.
};

/// Takes the weights of `staged` through the config's algorithms, calibrating on `data`.
Staged stage(const Model& model, Staged staged, const SmashConfig& config, const DataModule& data,
             Purpose purpose, const ProgressCallback& progress);

/// With no `read` for the weights that no algorithm can take.
std::vector<WeightRows> weights_of(const Staged& staged);

/// The model runs on the staged weights while this lives.
class Rehearsal {
 public:
  explicit Rehearsal(const Staged& staged);

  /// On one of them alone.
  Rehearsal(const Staged& staged, size_t layer) { add(staged, layer); }

 private:
  void add(const Staged& staged, size_t layer);

  std::deque<TrialPacking> trials_;
};

}  // namespace torchsmash
