#pragma once

#include "torchsmash/model/backend.h"

namespace torchsmash {

/// A model whose weights can be made virtual. A module tree is its own working copy. For
/// TorchScript, this is a copy of the code that shares the tensors, with its constants lifted to
/// parameters.
class WorkingCopy {
 public:
  /// `rewrite` may replace the copy, and must not change the original's tensors.
  explicit WorkingCopy(const Model& original, const ModelBackend::Rewrite& rewrite = {})
      : model_(original) {
    model_.backend_ = original.backend().working_copy(rewrite);
    model_.use_batcher(std::nullopt);
    model_.use_cuda_graphs(false);  // A replay would bypass the observers.
  }

  const Model& model() const { return model_; }

  /// Replaces the original's module by the working copy, for everyone who holds it. This cannot
  /// fail.
  void commit() const { model_.backend().commit(); }

 private:
  Model model_;
};

}  // namespace torchsmash
