#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "torchsmash/model/layers.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {

/// Pending new contents for a model's tensors. The model is unchanged until `commit`. The vectors
/// are parallel.
struct Replacements {
  explicit Replacements(std::vector<Layer> found)
      : layers(std::move(found)), values(layers.size()), packed(layers.size()) {}

  bool replaces(size_t index) const { return values[index].defined() || packed[index] != nullptr; }

  /// Writes the replacements into the module. This cannot fail.
  void commit() const;

  std::vector<Layer> layers;
  std::vector<at::Tensor> values;  ///< Each has any shape, or is undefined.
  std::vector<std::shared_ptr<const PackedWeight>>
      packed;  ///< A packed weight that is not null takes precedence over `values`.
};

/// Swaps the replacements into the model for the lifetime of this object.
class ScopedWeights {
 public:
  explicit ScopedWeights(const Replacements& replacements);

  /// Swaps in the replacement of one layer only.
  ScopedWeights(const Replacements& replacements, size_t layer) { add(replacements, layer); }

  ScopedWeights(const ScopedWeights&) = delete;
  ScopedWeights& operator=(const ScopedWeights&) = delete;
  ~ScopedWeights();

 private:
  void add(const Replacements& replacements, size_t layer);

  std::deque<TrialContents> trials_;
  std::vector<const torch::nn::Module*> owners_;  ///< The modules whose tensors may be resized.
};

}  // namespace torchsmash
