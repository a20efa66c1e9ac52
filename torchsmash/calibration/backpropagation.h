// Shows how much each of a layer's outputs matters to the model's own output, with no labels.
//
// The divergence from the original output is about quadratic in a small change. A random gradient
// whose covariance is that quadratic form, the Fisher matrix, is propagated back. A layer's outputs
// then get a gradient g, for which changing them by d costs E[(g . d)^2] / 2.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/model/inference.h"
#include "torchsmash/model/layers.h"
#include "torchsmash/weights/dispatch/observer.h"

namespace torchsmash {

class Backpropagation {
 public:
  /// An output of the model, and the divergence that counts for it: the mean KL divergence along
  /// `class_axis`, or without one the relative squared error.
  struct Target {
    at::Tensor values;
    std::optional<int64_t> class_axis;
    double weight = 1;
  };
  using FindTargets = std::function<std::vector<Target>(const Batch&, const c10::IValue& returned)>;

  /// Gets the float32 gradient of one use's outputs, with the channels last.
  using Take = std::function<void(const at::Tensor& gradient)>;

  /// Is called for each matmul and convolution of a watched layer, with the weight's rows that it
  /// uses. It returns what gets that use's gradient, if the output depends on it.
  using Watch = std::function<Take(size_t layer, const WeightUse& use, Range rows)>;

  /// The arguments must outlive this.
  Backpropagation(const Model& model, const InferenceScope& scope, const std::vector<Layer>& layers,
                  std::vector<bool> is_watched, FindTargets find_targets);
  Backpropagation(const Backpropagation&) = delete;
  Backpropagation& operator=(const Backpropagation&) = delete;
  ~Backpropagation();

  /// Runs a batch forward and backward. Returns why there is no gradient, or an empty string.
  std::string run(const Batch& batch, uint64_t seed, const Watch& watch);

 private:
  class Matrix;

  /// What lives for one batch.
  struct Run {
    /// Each watched use depends on it, so its gradient passes through them all.
    at::Tensor anchor;
    Watch watch;
    int64_t kept_bytes = 0;  ///< An estimate of what autograd holds.
  };

  void observe(size_t layer, const WeightUse& use);
  std::string try_to_run(const Batch& batch, uint64_t seed, const Watch& watch);

  const Model& model_;
  const InferenceScope& scope_;
  std::vector<bool> is_watched_;
  FindTargets find_targets_;
  std::vector<Matrix> matrices_;
  std::weak_ptr<Run> run_;
  std::mutex mutex_;
  std::deque<ScopedObserver> observers_;
};

}  // namespace torchsmash
