#pragma once

#include "torchsmash/model/model.h"

namespace torchsmash {

/// Calls the model on a batch of any size. If its export fixed or bounded the batch size, the
/// samples are split, and repeated to fill the last call. An output's samples run along its first
/// axis of that size; one that has no such axis is that of the last call.
c10::IValue call_in_fitting_batches(const Model& model, std::vector<at::Tensor> inputs);

}  // namespace torchsmash
