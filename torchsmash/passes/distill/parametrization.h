// The trainable parameters from which `distill` builds one tensor.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/model/replacements.h"

namespace torchsmash {

class Parametrization {
 public:
  /// A contiguous float32 tensor for the optimizer.
  struct Leaf {
    at::Tensor tensor;
    double unit;  ///< A large change for this tensor, which scales its learning rate.
  };

  virtual ~Parametrization() = default;

  const std::vector<Leaf>& leaves() const { return leaves_; }

  /// Computes the dense values from the leaves, for the model to run on.
  virtual at::Tensor values() = 0;

  /// Backpropagates the gradient of the last `values` to the leaves.
  virtual void backward(const at::Tensor& gradient) = 0;

  /// Converts to the stored types. Returns false if they cannot hold the result.
  virtual bool store_in(Replacements& replacements, size_t index) const = 0;

 protected:
  at::Tensor add_leaf(const at::Tensor& start, double unit);

 private:
  std::vector<Leaf> leaves_;
};

/// Returns the parametrization of one layer of `student`, or null if it has nothing to train. With
/// `is_pruned` its zeros stay zero, even where they are stored as codes.
std::unique_ptr<Parametrization> parametrization_for(const Replacements& student, size_t index,
                                                     bool is_pruned, const Distill& options);

}  // namespace torchsmash
