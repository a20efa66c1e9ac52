#pragma once

#include "torchsmash/model/backend.h"

namespace torchsmash {

/// A model whose weights can be made virtual. A module tree is its own draft. For TorchScript it is
/// a copy of the code with the same tensors, whose constants are parameters.
class WorkingCopy {
 public:
  /// `rewrite` may replace the copy, and must not change the original's tensors.
  explicit WorkingCopy(const Model& original, const ModelBackend::Rewrite& rewrite = {});

  const Model& model() const { return model_; }

  /// Makes the original's module the draft, for all who hold it. This cannot fail.
  void commit() const { model_.backend().commit(); }

 private:
  Model model_;
};

}  // namespace torchsmash
