#pragma once

#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "torchsmash/model/model.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {

/// Temporarily upcasts a 16-bit module tree to float32, if it takes only integer inputs, as a
/// language model does, or is a `Transcriber`. Most CPUs are many times slower in 16-bit floats.
class ScopedFloat32 {
 public:
  enum class When {
    kAtOnce,
    /// Upcasts each weight when it is read, so that only one is in memory as float32. Such weights
    /// get no gradients.
    kOnUse,
  };

  /// Leaves any other model unchanged, and also one that fails on `inputs` in float32.
  ScopedFloat32(const Model& model, const std::vector<at::Tensor>& inputs,
                When when = When::kAtOnce);

  /// Repeats the `method()` of an earlier scope on the same model, which spares the trial call.
  ScopedFloat32(const Model& model, std::optional<When> method);
  ScopedFloat32(const ScopedFloat32&) = delete;
  ScopedFloat32& operator=(const ScopedFloat32&) = delete;
  ~ScopedFloat32() { restore(); }

  /// Returns nothing if the model was left unchanged.
  std::optional<When> method() const { return method_; }

  /// Moves out the model's output for `inputs`, which is None if the model was left unchanged.
  c10::IValue take_trial_output() { return std::exchange(trial_output_, {}); }

 private:
  /// A constructor that delegates to this one restores the model if it throws.
  ScopedFloat32() = default;

  void upcast(const Model& model, When when);

  /// Returns whether the model runs in float32, and otherwise restores it.
  bool try_to_upcast(const Model& model, const std::vector<at::Tensor>& inputs, When when);
  void restore();

  std::vector<std::pair<at::Tensor, at::Tensor>> originals_;  ///< Each tensor, and what it held.
  std::deque<TrialContents> trials_;
  std::optional<When> method_;
  c10::IValue trial_output_;
};

}  // namespace torchsmash
