#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <memory>

namespace torchsmash {

/// Keeps images channels-last from one 2-D convolution to the next, which saves transposing them
/// twice in each. Every op that might depend on the layout still gets the one it had. If the copy
/// for that would miss a later write, or hide one, the graph stays as it is.
void keep_channels_last(const std::shared_ptr<torch::jit::Graph>& graph);

}  // namespace torchsmash
