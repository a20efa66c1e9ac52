// Rotary position embedding (RoPE). Channel i of a head pairs with i + head size / 2.
#pragma once

#include <ATen/core/Tensor.h>

#include "torchsmash/hub/models/settings.h"

namespace torchsmash::hub {

/// Holds RoPE's frequencies: the angle by which each channel pair rotates per position.
struct Rotary {
  /// `rope` is a config's `rope_parameters` or `rope_scaling`. The other arguments stand for what
  /// it leaves out.
  Rotary(const Settings& rope, int64_t head_size, double usual_base, int64_t context_length);

  std::string type;
  double base;
  double factor = 1;           ///< How many times as long the scaling makes the context.
  int64_t original_context;    ///< The context length before that.
  double gain = 1;             ///< YaRN multiplies queries and keys by this.
  bool has_usual_yarn = true;  ///< Whether YaRN has no settings but those above.
  at::Tensor plain;            ///< The frequencies before the scaling.
  at::Tensor frequencies;
};

/// Rotates the queries and keys of the tokens of one pass.
class Rope {
 public:
  Rope(const at::Tensor& frequencies, double gain, const at::Tensor& positions,
       const at::Tensor& states);

  /// `x` is [batch, tokens, heads, head size], and may be changed.
  at::Tensor operator()(const at::Tensor& x) const;

 private:
  at::Tensor cos_;
  at::Tensor sin_;
  at::Tensor signed_sin_;
};

}  // namespace torchsmash::hub
