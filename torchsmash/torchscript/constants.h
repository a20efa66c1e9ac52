#pragma once

#include "torchsmash/torchscript/graphs.h"

namespace torchsmash {

/// Turns the float tensors that graphs hold as constants, as frozen ones do, into parameters. The
/// JIT cannot fold those, and does not compare them with each other.
///
/// One that freezing named after its attribute gets that path back. Others are `constant_N`.
void lift_constants(const jit::Module& root);

/// Replaces the GPUs that graphs and attributes name by the CPU. Returns whether there were any.
/// It changes all of the module's compilation unit, so the module must have just been loaded.
bool name_only_cpu(const jit::Module& root);

/// Moves all tensors, also those that graphs hold, and makes the code name `device` for any other.
/// Methods that have run already do not follow.
void place_on(const jit::Module& root, c10::Device device);

}  // namespace torchsmash
