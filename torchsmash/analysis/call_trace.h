#pragma once

#include <optional>
#include <vector>

#include "torchsmash/analysis/liveness.h"
#include "torchsmash/model/layers.h"
#include "torchsmash/weights/packed/patches.h"

namespace torchsmash {

/// One use of a weight as a layer.
struct LayerUse {
  std::vector<int64_t> input_shape;
  std::optional<ConvolutionGeometry> geometry;
  int64_t outputs = 0;  ///< Of a product.
};

/// What one call of a model does. Counts are for one sample.
struct CallTrace {
  Liveness activations;
  std::vector<std::vector<LayerUse>> uses;  ///< For each layer.
  std::vector<double> macs;                 ///< Likewise.
  double all_macs = 0;                      ///< Also of products between activations.
};

/// Watches the ops that the model's code calls, in their order. What happens inside one is not
/// seen.
CallTrace trace_call(const Model& model, const std::vector<Layer>& layers,
                     const std::vector<at::Tensor>& inputs);

}  // namespace torchsmash
