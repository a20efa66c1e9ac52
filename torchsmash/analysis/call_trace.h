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
  int64_t outputs = 0;  ///< The output features of a matmul.
};

/// What one call of a model does. Counts are for one sample.
struct CallTrace {
  Liveness activations;
  std::vector<std::vector<LayerUse>> uses;  ///< For each layer.
  std::vector<double> macs;                 ///< For each layer.
  double all_macs = 0;                      ///< Includes matmuls between activations.
};

/// Traces the ops that the model's code calls, in order. Ops nested inside another op are not seen.
CallTrace trace_call(const Model& model, const std::vector<Layer>& layers,
                     const std::vector<at::Tensor>& inputs);

}  // namespace torchsmash
