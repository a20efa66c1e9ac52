#pragma once

#include "torchsmash/graph/optimized/fused_kernels.h"

namespace torchsmash {

/// The operation of a fused node. Its operands are the body's inputs, and then its links.
struct FusedOperation {
  /// The members of `Links`.
  enum Link { kShared, kInput, kOutput, kOther, kEarlierWeight };

  void operator()(const Node& node, c10::Stack& stack) const;

  FusedKernel kernel;
  std::vector<Link> links = {};
  std::shared_ptr<KeptPlan> plan = std::make_shared<KeptPlan>();
};

/// Returns the operand of a fused node that its body knows as `inner`, if there is one.
std::optional<ValueId> outer_value(const Node& node, std::optional<ValueId> inner);

/// Returns the frame for the body of a fused node within another one.
Frame frame_of(const Node& fused, const Frame& outer);

/// Gives a fused node the value as a further operand.
void add_link(Node& node, FusedOperation::Link link, ValueId value);

}  // namespace torchsmash
