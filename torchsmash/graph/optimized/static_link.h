// Lets a fused node write its result as the int8 codes that the convolutions after it read.
#pragma once

#include "torchsmash/graph/graph.h"
#include "torchsmash/weights/packed/cpu_static.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// What the node that writes one image and the nodes that read it share during a call.
struct StaticLink : torch::CustomClassHolder {
  /// What reads the image, beside the convolutions that take it as their input.
  struct Readers {
    bool has_skips = false;  ///< Convolutions add it as their residual, or poolings read it.
    bool has_others = false;
    bool is_pooled = false;  ///< Max pooling alone reads it, and all those read the result.
  };

  /// Returns a node that takes the convolutions' weights. It gives a link, or None where the first
  /// of them has no static inputs.
  static Node node(std::vector<Operand> weights, Readers readers, ValueId result);

  /// Returns a node for the part of a concatenation that follows the `earlier` ones. It gives a
  /// link if that of the `whole` needs codes alone.
  static Node part_node(ValueId whole, std::span<const ValueId> earlier, ValueId result);

  /// Returns the one of `links` whose `stand_in` is `x`, or null.
  static const StaticLink* standing_in(const at::Tensor& x, c10::ArrayRef<const StaticLink*> links);

  /// Whether a larger code means a larger value in all channels.
  bool keeps_order() const;

  /// Whether `weight` can read `codes`.
  bool serves(const PackedWeight& weight) const;

  /// Calls `write` to compute an image of these sizes, with an output of floats, codes or both,
  /// and returns the node's result. That is `stand_in` where no reader needs floats. `link` may be
  /// null.
  using Write = c10::function_ref<void(kernels::Output)>;
  static at::Tensor produce(StaticLink* link, at::IntArrayRef sizes, Write write);

  /// Takes the image's codes, and returns `stand_in`.
  at::Tensor hold(at::Tensor given);

  StaticQuantizer quantizer(int64_t channels) const;

  /// Returns the values of `codes` as an image of floats, which give the same codes again.
  at::Tensor floats() const;

  const PackedWeight* reader = nullptr;  ///< The model holds it throughout the call.
  int64_t first_channel = 0;             ///< Among the reader's.
  bool needs_floats = false;
  at::Tensor codes;     ///< [batch, positions..., channels]; undefined unless they were written.
  at::Tensor stand_in;  ///< The view of `codes` that was returned in place of floats, if any.
};

}  // namespace torchsmash
