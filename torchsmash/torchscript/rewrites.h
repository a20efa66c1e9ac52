// The rewrites of a TorchScript module's graphs and attributes.
#pragma once

#include <memory>
#include <string>

#include "torchsmash/base/target_modules.h"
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

/// `weight_norm`, `spectral_norm` and `torch.nn.utils.prune` compute a weight in every call, from
/// tensors that no layer reads. This computes each once, stores it in the place of the tensor of
/// its own shape, and empties a mask that nothing reads any more. `root` must be a copy.
void fold_parametrizations(const jit::Module& root);

/// Turns each tensor [experts, rows, columns] that is multiplied into a list of matrices, and each
/// batched matmul with it into one matmul per expert, which kernels and calibration treat like any
/// linear layer. `root` must be a copy whose constants were lifted.
void split_stacks(const jit::Module& root);

/// Makes each depthwise convolution take its number of groups from its weight, and not from a
/// constant, so that it can lose channels. `root` must be a copy whose constants were lifted.
void free_depthwise_widths(const jit::Module& root);

/// Inlines the attributes, folds batch norms, drops dropout and keeps images channels-last.
/// `copy` is from `copy_structure`, and its tensors stay as they are.
jit::Module freeze_graphs(const jit::Module& copy);

/// Keeps images channels-last from one 2-D convolution to the next, which saves transposing them
/// twice in each. Every op that might depend on the layout still gets the one it had. If the copy
/// for that would miss a later write, or hide one, the graph stays as it is.
void keep_channels_last(const std::shared_ptr<jit::Graph>& graph);

/// Makes `method` run the blocks in `targets` once in `interval` calls, and reuse their outputs in
/// between. `copy` is from `copy_structure`, and is changed.
jit::Module add_step_cache(const jit::Module& copy, const std::string& method,
                           const TargetModules& targets, int64_t interval);

}  // namespace torchsmash
