#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "torchsmash/model/layers.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {

/// New contents for a model's tensors, before anything is done to it. The vectors run in parallel.
struct Replacements {
  explicit Replacements(std::vector<Layer> found)
      : layers(std::move(found)), values(layers.size()), packed(layers.size()) {}

  bool replaces(size_t index) const { return values[index].defined() || packed[index] != nullptr; }

  /// Puts them into the module. Nothing in this can be refused.
  void commit() const;

  std::vector<Layer> layers;
  std::vector<at::Tensor> values;  ///< Of any shape, or undefined.
  std::vector<std::shared_ptr<const PackedWeight>>
      packed;  ///< Null, or else it replaces those too.
};

/// The model runs on the replacements while this lives.
class ScopedWeights {
 public:
  explicit ScopedWeights(const Replacements& replacements);

  /// On one of them alone.
  ScopedWeights(const Replacements& replacements, size_t layer) { add(replacements, layer); }

  ScopedWeights(const ScopedWeights&) = delete;
  ScopedWeights& operator=(const ScopedWeights&) = delete;
  ~ScopedWeights();

 private:
  void add(const Replacements& replacements, size_t layer);

  std::deque<TrialContents> trials_;
  std::vector<const torch::nn::Module*> owners_;  ///< Of the tensors that may have other shapes.
};

}  // namespace torchsmash
