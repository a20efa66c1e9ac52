#pragma once

#include "torchsmash/analysis/call_trace.h"
#include "torchsmash/passes/mixed_precision/problem.h"
#include "torchsmash/pipeline/pending_model.h"

namespace torchsmash {

/// Returns the cost of a layer as it is in `pending`, without its loss and its latency.
Cost cost_of(const PendingModel& pending, size_t layer, const CallTrace& trace);

/// Returns a problem whose only option for each layer is its state in `pending`.
Problem problem_of(const PendingModel& pending, const CallTrace& trace);

/// Returns the bit width of the layer's activations when they have no static quantization.
int usual_input_bits(const PendingModel& pending, size_t layer);

}  // namespace torchsmash
