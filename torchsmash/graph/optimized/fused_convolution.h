#pragma once

#include "torchsmash/graph/optimized/epilogue.h"

namespace torchsmash {

/// A convolution and its epilogue, ready for inputs of one size. It keeps no weight alive, so it
/// may run only while a frame holds the same ones.
struct FusedConvolution {
  /// Returns nothing if the kernels cannot run the body's layer on an input of the sizes `x`.
  static std::optional<FusedConvolution> of(const Graph& body, const Frame& frame,
                                            at::IntArrayRef x, const Links& links);

  bool reads_codes() const { return packed != nullptr && packed->reads_codes(); }

  /// Does what `EpilogueBuilder::set_residual` does.
  bool set_residual(const c10::IValue& given, const Links& links);

  /// Returns the layer's input `x` as the kernel reads it, or an undefined tensor if it cannot.
  at::Tensor image_of(const at::Tensor& x, const Links& links) const;

  /// Returns the input that `write(link)` produces, as codes if the layer reads those.
  at::Tensor input_from(c10::function_ref<at::Tensor(StaticLink*)> write) const;

  at::Tensor run(const at::Tensor& image, StaticLink* link);

  /// Returns the result of `compute`, which writes to the outputs of `ready`.
  at::Tensor produce(StaticLink* link, c10::function_ref<void()> compute);

  void count_call() const;
  kernels::Output output(const at::Tensor& y) const;

  const PackedWeight* packed;                  ///< Null for a small float weight.
  std::shared_ptr<const PackedWeight> merged;  ///< What runs in its place if its groups are narrow.
  ConvolutionGeometry geometry;
  EpilogueBuilder epilogue;
  std::optional<CpuConvolution> ready = {};  ///< Absent for a weight with low-rank factors.
};

}  // namespace torchsmash
