#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <vector>

#include "torchsmash/config/report.h"
#include "torchsmash/model/model.h"
#include "torchsmash/sparsity/data_sparsifier.h"

namespace torchsmash {

struct SparseQuantizeOptions {
  /// False rounds each row over its whole range first, and ranks the rounded values.
  bool sparsify_first = true;

  /// Tables of the model, as `table.ptr()`; by default all.
  std::vector<std::shared_ptr<torch::nn::Module>> select_embeddings = {};

  int bits = 8;  ///< 8 or 4.
};

/// Prunes and packs the model's `Embedding` and `EmbeddingBag` tables in place, with a scale and an
/// offset for each row. Pruned entries are exactly zero. If it throws, the model is as it was.
///
/// `sparsifier` makes one step, on items named as the weights, which are then removed. One that it
/// has already brings its own config.
SmashReport post_training_sparse_quantize(const Model& model, BaseDataSparsifier& sparsifier,
                                          const SparseQuantizeOptions& options = {});

inline SmashReport post_training_sparse_quantize(const Model& model,
                                                 BaseDataSparsifier&& sparsifier,
                                                 const SparseQuantizeOptions& options = {}) {
  return post_training_sparse_quantize(model, sparsifier, options);
}

}  // namespace torchsmash
