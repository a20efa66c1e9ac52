// What `distill` trains of one tensor.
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
    double unit;  ///< A change of this size is large for it.
  };

  virtual ~Parametrization() = default;

  const std::vector<Leaf>& leaves() const { return leaves_; }

  /// The dense values that the leaves make, for the model to run on.
  virtual at::Tensor values() = 0;

  /// Takes the gradient for the last `values` to the leaves.
  virtual void pass_back(const at::Tensor& gradient) = 0;

  /// Rounds to the types that are stored. Returns false if they cannot hold the result.
  virtual bool store_in(Replacements& replacements, size_t index) const = 0;

 protected:
  at::Tensor add_leaf(const at::Tensor& start, double unit);

 private:
  std::vector<Leaf> leaves_;
};

/// For a norm, a bias or a matrix of ordinary floats. A matrix keeps its zeros.
std::unique_ptr<Parametrization> parametrize_plain(const at::Tensor& values);

struct ParametrizationOptions {
  Distill::Train train = Distill::Train::kAuto;
  int64_t rank = 0;        ///< Of the adapters to add.
  bool is_pruned = false;  ///< Then its zeros stay, also where they are stored as codes.

  /// The values that it was made from, between whose levels codes start.
  at::Tensor original;
};

std::unique_ptr<Parametrization> parametrize_compressed(const PackedWeight& weight,
                                                        const ParametrizationOptions& options);

}  // namespace torchsmash
