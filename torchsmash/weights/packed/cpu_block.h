// A depthwise convolution together with the layers around it, as in MobileNet's inverted residual.
// The images between them are the largest in such a model, so they are made a few lines at a time,
// and never leave the cache.
#pragma once

#include "torchsmash/weights/packed/integer_depthwise.h"

namespace torchsmash {

/// Two-dimensional layers, each of which reads the one before. Only the last one's outputs are
/// kept.
struct ConvolutionBlock {
  const CpuConvolution* expansion = nullptr;   ///< Null, or any layer that is not depthwise.
  const CpuConvolution* depthwise = nullptr;   ///< It cannot have a transform.
  const CpuConvolution* projection = nullptr;  ///< Null, or pointwise.
  StaticQuantizer* quantizer = nullptr;        ///< If set, the projection reads its codes.
  const IntegerDepthwise* integers = nullptr;  ///< If set, it stands in for the depthwise layer.
};

/// Whether bands of lines are faster than whole images. Without `integers`, nothing else is gained
/// over running the layers one by one. `image` has the sizes of the block's input.
bool is_worth_bands(const ConvolutionBlock& block, at::IntArrayRef image);

/// `image` may be codes if the expansion reads those.
void convolve_block(const ConvolutionBlock& block, const at::Tensor& image);

}  // namespace torchsmash
