#pragma once

#include "torchsmash/analysis/call_trace.h"
#include "torchsmash/passes/mixed_precision/problem.h"
#include "torchsmash/pipeline/pending_model.h"

namespace torchsmash {

/// Of a layer as it is staged, without its loss and its time.
Cost cost_of(const PendingModel& pending, size_t layer, const CallTrace& trace);

/// With one option for each layer.
Problem problem_of(const PendingModel& pending, const CallTrace& trace);

/// The bits in which the layer's kernel takes inputs that have no fixed range.
int usual_input_bits(const PendingModel& pending, size_t layer);

}  // namespace torchsmash
