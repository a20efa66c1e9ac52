#pragma once

#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "torchsmash/model/model.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {

/// While this lives, a module tree of 16-bit floats that takes only integers, as a language model
/// does, computes in float32. Most CPUs would take many times as long for its own type.
class ScopedFloat32 {
 public:
  enum class When {
    kAtOnce,
    kOnUse,  ///< For weights, so that only one is ever in memory as float32. They get no gradients.
  };

  /// Changes nothing for any other model, nor for one that then fails on `inputs`.
  ScopedFloat32(const Model& model, const std::vector<at::Tensor>& inputs,
                When when = When::kAtOnce);

  /// Repeats the `method()` of an earlier scope on the same model, which spares the trial call.
  ScopedFloat32(const Model& model, std::optional<When> method);
  ScopedFloat32(const ScopedFloat32&) = delete;
  ScopedFloat32& operator=(const ScopedFloat32&) = delete;
  ~ScopedFloat32() { restore(); }

  /// Nothing if the model was left as it is.
  std::optional<When> method() const { return method_; }

  /// Hands over what the model returned for `inputs`; None if it was left as it is.
  c10::IValue take_trial_output() { return std::exchange(trial_output_, {}); }

 private:
  /// A constructor that delegates to this one restores the model if it throws.
  ScopedFloat32() = default;

  void widen(const Model& model, When when);

  /// Returns whether the model runs when widened, and otherwise restores it.
  bool try_to_widen(const Model& model, const std::vector<at::Tensor>& inputs, When when);
  void restore();

  std::vector<std::pair<at::Tensor, at::Tensor>> originals_;  ///< Each tensor, and what it held.
  std::deque<TrialContents> trials_;
  std::optional<When> method_;
  c10::IValue trial_output_;
};

}  // namespace torchsmash
