#pragma once

#include <c10/util/FunctionRef.h>

#include <map>

#include "torchsmash/pipeline/weight_encoder.h"

namespace torchsmash {

/// Gives the static convolutions that read one image the same input scales and range, so that it is
/// quantized once for all of them. An image is named by the index of its first reader.
class SharedRanges {
 public:
  using Encode = c10::function_ref<Attempt(const InputTransform* shared)>;

  /// Returns the attempt with the transform of the first reader that has the same options. That was
  /// fitted to other weights, so the layer keeps its own where it would lose much more.
  Attempt best(size_t image, const WeightSlot& slot, const LayerInputs& inputs,
               Encode encode) const;

  /// Offers the weight's transform to the later readers, if it has a range that they could use.
  void offer(size_t image, const WeightSlot& slot, const CompressedWeight& weight);

 private:
  struct Offer {
    const WeightSlot* slot;
    InputTransform transform;
  };

  std::multimap<size_t, Offer> offers_;
};

}  // namespace torchsmash
