#include "torchsmash/model/working_copy.h"

namespace torchsmash {

WorkingCopy::WorkingCopy(const Model& original, const ModelBackend::Rewrite& rewrite)
    : model_(original) {
  model_.backend_ = original.backend().working_copy(rewrite);
  model_.use_batcher(std::nullopt);
  model_.use_cuda_graphs(false);  // A replay would bypass the observers.
}

}  // namespace torchsmash
