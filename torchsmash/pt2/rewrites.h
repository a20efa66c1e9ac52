// Edits of a program that its file keeps. Each reads the method's graph and changes its document,
// and those that return an optional return nothing if they find nothing to do.
#pragma once

#include <optional>

#include "torchsmash/pt2/method.h"

namespace torchsmash::pt2 {

/// `weight_norm`, `spectral_norm` and `torch.nn.utils.prune` compute a weight in every call. This
/// computes each once, and stores it under the name of the tensor of its own shape.
std::optional<Document> fold_parametrizations(const Method& method);

/// Folds each batch norm in eval mode into the convolution that only it reads.
std::optional<Document> fold_batch_norms(const Method& method);

/// Makes each depthwise convolution take its number of groups from its weight, so that it can lose
/// channels.
std::optional<Document> free_depthwise_widths(const Method& method);

/// Makes the method run the blocks in `targets` once in `interval` calls.
Document add_step_cache(const Method& method, const TargetModules& targets, int64_t interval);

/// If tensors have been resized, this runs the program once to correct the shapes that the document
/// records for its values.
void update_shapes(Document& document, const Method& method, c10::Device device);

}  // namespace torchsmash::pt2
