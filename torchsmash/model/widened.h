#pragma once

#include <utility>
#include <vector>

#include "torchsmash/model/model.h"

namespace torchsmash {

/// While this lives, a module tree of 16-bit floats that takes only integers, as a language model
/// does, computes in float32. Most CPUs would take many times as long for its own type.
class Widened {
 public:
  /// Changes nothing for any other model, nor for one that then fails on `inputs`.
  Widened(const Model& model, const std::vector<at::Tensor>& inputs);
  Widened(const Widened&) = delete;
  Widened& operator=(const Widened&) = delete;
  ~Widened() { restore(); }

 private:
  void restore();

  std::vector<std::pair<at::Tensor, at::Tensor>> originals_;  ///< Each tensor, and what it held.
};

}  // namespace torchsmash
