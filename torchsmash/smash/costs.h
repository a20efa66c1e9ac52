#pragma once

#include "torchsmash/mixed_precision/call_trace.h"
#include "torchsmash/smash/staged.h"

namespace torchsmash {

/// Of a layer as it is staged, without its loss and its time.
Cost cost_of(const Staged& staged, size_t layer, const CallTrace& trace);

/// With one option for each layer.
Problem problem_of(const Staged& staged, const CallTrace& trace);

/// The bits in which the layer's kernel takes inputs that have no fixed range.
int usual_input_bits(const Staged& staged, size_t layer);

}  // namespace torchsmash
