#pragma once

#include "torchsmash/graph/optimized/fused_kernels.h"

namespace torchsmash {

/// The operation of a fused node. Its operands are the body's inputs, and then its links.
struct FusedOperation {
  /// The members of `Links`.
  enum Link { kShared, kInput, kOutput, kEarlierWeight };

  void operator()(const Node& node, c10::Stack& stack) const;

  FusedKernel kernel;
  std::vector<Link> links = {};
};

/// Gives a fused node the value as a further operand.
void add_link(Node& node, FusedOperation::Link link, ValueId value);

}  // namespace torchsmash
