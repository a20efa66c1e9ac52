// Lets an elementwise op overwrite an operand that nothing else can see. That saves an allocation,
// and with it the page faults on memory that glibc has given back to the system.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace torchsmash {

/// Returns the op that gives the same values as `op` in its first operand, if one is known to.
std::optional<c10::OperatorHandle> in_place_variant(const c10::OperatorHandle& op);

/// Whether such an op can take these arguments: the first has the result's type and shape, and
/// nothing else refers to its memory.
bool may_overwrite_first(const c10::Stack& arguments);

}  // namespace torchsmash
