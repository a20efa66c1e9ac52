#pragma once

#include "torchsmash/graph/optimized/fused_kernels.h"

namespace torchsmash {

/// Whether the node could be part of an epilogue, when its operand at `place` is the layer's
/// result.
bool may_join_epilogue(const Node& node, size_t place);

bool is_reshape(const Node& node);

/// Whether the node is a step of an epilogue that is worth a kernel with no layer before it.
bool may_start_epilogue(const Node& node);

/// Allocates floats of these sizes, with the channels last in memory.
at::Tensor empty_channels_last(at::IntArrayRef sizes, int64_t channel_axis);

/// Folds the nodes that follow a layer into one kernel epilogue: first any number of batch norms
/// and per-channel products and sums, then an activation, and one residual before or after that.
class EpilogueBuilder {
 public:
  using Skips = c10::ArrayRef<const StaticLink*>;

  /// `sizes` are those of the layer's result, whose channels run along `channel_axis`.
  EpilogueBuilder(at::DimVector sizes, int64_t channel_axis, const at::Tensor& bias);

  /// Takes as many nodes as it can, from the body's node `first` on. A residual may be the codes of
  /// one of the `skips`.
  void take_steps(const Graph& body, const Frame& frame, size_t first = 1, Skips skips = {});

  /// The body's operand that is the residual, or null. Of all operands, it alone is not copied.
  const Operand* residual_operand() const { return residual_operand_; }

  /// Makes `given` the residual, and returns false if the kernels cannot read it.
  bool set_residual(const c10::IValue& given, Skips skips);
  void release_residual() { residual_.reset(); }

  /// The number of the body's nodes that are taken, with the layer.
  size_t nodes() const { return nodes_; }
  at::IntArrayRef sizes() const { return sizes_; }

  at::Tensor empty_result() const { return empty_channels_last(sizes_, channel_axis_); }

  /// Returns the output that writes to `result`, if that is defined. It points into this builder.
  kernels::Output output(Range rows, const at::Tensor& result) const;

 private:
  bool take(const Operands& step, size_t place, Skips skips);
  bool take_view(const Operands& step);
  bool take_permutation(const Operands& step);
  bool take_batch_norm(const Operands& step);
  bool take_factor(const c10::IValue& factor);
  bool take_addend(const Operands& step, size_t place, Skips skips);
  bool set_codes(const StaticLink& skip);
  bool set_floats(const at::Tensor& given);

  /// Returns a value for each channel, or nothing if the operand differs along another axis.
  std::vector<float> per_channel(const c10::IValue& operand) const;
  bool has_activation() const {
    return epilogue_.activation.kind != kernels::Activation::Kind::kNone;
  }
  bool is_affine() const { return !has_activation() && residual_operand_ == nullptr; }

  at::DimVector sizes_;
  int64_t channel_axis_;
  size_t nodes_ = 0;
  std::vector<float> scales_;  ///< Empty for ones.
  std::vector<float> bias_;
  const Operand* residual_operand_ = nullptr;
  at::Tensor residual_;  ///< Floats or codes; contiguous, with the channels last.
  std::vector<float> residual_steps_;
  kernels::Epilogue epilogue_;
};

}  // namespace torchsmash
