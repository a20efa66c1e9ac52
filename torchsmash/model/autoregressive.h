#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace torchsmash {

/// The interface for token-by-token decoding. A module that also derives from it supports
/// `decode_speed`.
class Autoregressive {
 public:
  /// Takes the next token ids [batch, tokens], and returns the logits that follow the last.
  using Step = std::function<at::Tensor(const at::Tensor&)>;

  virtual ~Autoregressive() = default;

  /// Starts an empty sequence. The returned step function remembers the tokens that it is given.
  virtual Step start_sequence() = 0;
};

}  // namespace torchsmash
