// Lets a fused node write its result as the int8 codes that the convolutions after it read.
#pragma once

#include "torchsmash/graph/graph.h"
#include "torchsmash/weights/packed/cpu_static.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// What the node that writes one image and the convolutions that read it share during a call.
struct StaticLink : torch::CustomClassHolder {
  /// What reads the image, beside those convolutions.
  enum class Readers {
    kNoOthers,
    kOthers,
    kPooling,  ///< Max pooling alone reads it, and only the convolutions read that.
  };

  /// Returns a node that takes the convolutions' weights. It gives a link, or None where the first
  /// of them has no static inputs.
  static Node node(std::vector<Operand> weights, Readers readers, ValueId result);

  /// Whether `weight` can read `codes`.
  bool serves(const PackedWeight& weight) const;

  /// Calls `write(floats, codes)`, of which either may be absent, to compute an image of these
  /// sizes, and returns the node's result. Where no reader needs floats, that is a view of `codes`.
  /// `link` may be null.
  using Write = c10::function_ref<void(const at::Tensor& floats, const kernels::CodeOutput& codes)>;
  static at::Tensor produce(StaticLink* link, at::IntArrayRef sizes, Write write);

  /// Returns `image` as floats, which give the same codes again.
  at::Tensor floats_of(const at::Tensor& image) const;

  std::shared_ptr<const PackedWeight> reader;
  bool needs_floats = false;
  at::Tensor codes;  ///< [batch, positions..., channels]; undefined unless they were written.
};

}  // namespace torchsmash
