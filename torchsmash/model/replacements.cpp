#include "torchsmash/model/replacements.h"

#include "torchsmash/runtime/resizing.h"

namespace torchsmash {

void Replacements::commit() const {
  for (size_t i = 0; i < layers.size(); ++i) {
    for (const at::Tensor& holder : layers[i].holders) {
      if (values[i].defined()) replace_values(holder, values[i]);
      if (packed[i] != nullptr) set_source(holder, {.packed = packed[i]});
    }
    if (layers[i].owner != nullptr) follow_depthwise_width(*layers[i].owner);
  }
}

ScopedWeights::ScopedWeights(const Replacements& replacements) {
  for (size_t i = 0; i < replacements.layers.size(); ++i) add(replacements, i);
}

void ScopedWeights::add(const Replacements& replacements, size_t layer) {
  const at::Tensor& values = replacements.values[layer];
  for (const at::Tensor& holder : replacements.layers[layer].holders) {
    if (values.defined() && values.sizes() != holder.sizes()) remember_shape(holder);
    if (replacements.packed[layer] != nullptr) {
      trials_.emplace_back(holder, replacements.packed[layer]);
    } else if (values.defined()) {
      trials_.emplace_back(holder, values.to(holder.scalar_type()));  // The model may be upcast.
    }
  }
  if (const torch::nn::Module* owner = replacements.layers[layer].owner;
      owner != nullptr && values.defined())
    follow_depthwise_width(*owners_.emplace_back(owner));
}

ScopedWeights::~ScopedWeights() {
  trials_.clear();
  for (const torch::nn::Module* owner : owners_) follow_depthwise_width(*owner);
}

}  // namespace torchsmash
