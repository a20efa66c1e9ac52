#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace torchsmash {

/// A module that also derives from this has a `decode_speed`.
class Autoregressive {
 public:
  /// Takes the next token ids [batch, tokens], and returns the logits that follow the last.
  using Step = std::function<at::Tensor(const at::Tensor&)>;

  virtual ~Autoregressive() = default;

  /// A sequence with no tokens yet, which remembers those that it is given.
  virtual Step start_sequence() = 0;
};

}  // namespace torchsmash
