#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <vector>

#include "torchsmash/config/report.h"
#include "torchsmash/model/model.h"
#include "torchsmash/sparsity/data_sparsifier.h"

namespace torchsmash {

struct SparseQuantizeOptions {
  /// If false, each row is quantized over its whole range first, and the quantized values are
  /// ranked.
  bool sparsify_first = true;

  /// The embeddings to compress, each given as `embedding.ptr()`; by default all.
  std::vector<std::shared_ptr<torch::nn::Module>> select_embeddings = {};

  int bits = 8;  ///< 8 or 4.
};

/// Prunes and quantizes the model's `Embedding` and `EmbeddingBag` weights in place, with a scale
/// and an offset for each row. Pruned elements are exactly zero. If it throws, the model is
/// unchanged.
///
/// `sparsifier` makes one step, on items that are named after the weights and then removed. An item
/// that it already has keeps its own config.
SmashReport post_training_sparse_quantize(const Model& model, BaseDataSparsifier& sparsifier,
                                          const SparseQuantizeOptions& options = {});

inline SmashReport post_training_sparse_quantize(const Model& model,
                                                 BaseDataSparsifier&& sparsifier,
                                                 const SparseQuantizeOptions& options = {}) {
  return post_training_sparse_quantize(model, sparsifier, options);
}

}  // namespace torchsmash
