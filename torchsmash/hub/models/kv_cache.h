#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace torchsmash::hub {

/// The KV cache of one batch of sequences on one model. A copy can be continued independently.
class KvCache {
 public:
  /// Returns the number of cached tokens in each sequence.
  int64_t length() const { return length_; }

  /// Keeps these sequences, in this order. One may be named several times, as in a beam search.
  void select(const at::Tensor& sequences);

 private:
  friend class CausalLm;
  friend class Attention;

  /// Both tensors are [batch, heads, capacity, head size], or hold the bytes of a quantized row in
  /// their last axis. The first `length_` positions are valid.
  struct Layer {
    Layer() = default;
    Layer(const Layer& other);
    Layer(Layer&&) = default;
    Layer& operator=(const Layer& other) { return *this = Layer(other); }
    Layer& operator=(Layer&&) = default;

    at::Tensor keys;
    at::Tensor values;
  };

  /// Makes room in all layers for the tokens of `fresh` [batch, tokens, heads, row]. Allocating
  /// them one by one, between a pass's activations, would fragment the heap.
  void reserve(size_t layers, const at::Tensor& fresh);

  std::vector<Layer> layers_;
  int64_t length_ = 0;
  at::Tensor constant_;  ///< The GPU copy of the model's RoPE frequencies.
  at::Tensor position_;  ///< Holds `length_` on the GPU during CUDA graph capture.
};

}  // namespace torchsmash::hub
