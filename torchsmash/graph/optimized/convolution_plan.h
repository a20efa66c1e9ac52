#pragma once

#include "torchsmash/graph/optimized/fused_convolution.h"
#include "torchsmash/graph/optimized/operand_copy.h"
#include "torchsmash/weights/packed/cpu_block.h"

namespace torchsmash {

/// The layers of a fused convolution or block, with their batch norms folded. That work would be a
/// tenth of a small network's time, so a plan serves later calls too, while its operands are equal.
class ConvolutionPlan {
 public:
  /// Returns what `use` makes of a plan for an input of the sizes `x`, or nothing if the kernels
  /// cannot run the body. Calls that overlap get plans of their own.
  static Computed with(const Graph& body, const Frame& frame, at::IntArrayRef x, const Links& links,
                       c10::function_ref<Computed(ConvolutionPlan&)> use);

  FusedConvolution& first() { return layers_.front(); }

  /// The number of the body's nodes that it runs.
  size_t nodes() const { return nodes_; }

  /// `image` is what `first()` reads.
  at::Tensor run(at::Tensor image, StaticLink* output);

 private:
  bool prepare(const Graph& body, const Frame& frame, at::IntArrayRef x, const Links& links);
  bool add_layer(const Graph& body, const Frame& frame, const Links& links,
                 const Node* within_block);
  void prepare_block(size_t middle);
  void copy_operands(const Graph& body, const Frame& frame);

  /// Takes this call's residuals, and returns false if the plan does not suit the call.
  bool renew(const Frame& frame, at::IntArrayRef x, const Links& links);

  at::DimVector input_sizes_;
  size_t nodes_ = 0;
  std::vector<FusedConvolution> layers_;
  /// Each is a layer and the body's input that it adds, unless that is a literal.
  std::vector<std::pair<size_t, std::optional<ValueId>>> residuals_;
  std::vector<std::pair<ValueId, OperandCopy>> operands_;  ///< All whose values the layers hold.

  std::optional<ConvolutionBlock> block_;  ///< It points to the layers and to the two below.
  std::optional<StaticQuantizer> quantizer_;
  std::optional<IntegerDepthwise> integers_;
};

}  // namespace torchsmash
