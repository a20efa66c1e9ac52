// The operations of nodes that run subgraphs. Each takes its operands flat, with no lists.
#pragma once

#include "torchsmash/graph/graph.h"

namespace torchsmash {

/// Runs the body with gradients on or off.
Node::Operation grad_mode_operation(bool enabled);

/// Runs the body under autocast to `type`, or with autocast off. With no `device`, the body runs in
/// its caller's state.
Node::Operation autocast_operation(std::optional<c10::DeviceType> device, at::ScalarType type,
                                   bool enabled);

/// Runs the first body if the first operand is true, and else the second.
Node::Operation branch_operation();

/// Runs the second body for as long as the first returns true. It returns new values for the first
/// `carried` operands.
Node::Operation while_operation(size_t carried);

/// Runs the body for each index along the first axis of `scanned` operands, which follow the
/// `carried` ones. The body returns the new carried values, and then outputs, which are stacked.
Node::Operation scan_operation(size_t carried, size_t scanned);

}  // namespace torchsmash
