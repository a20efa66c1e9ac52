#include "torchsmash/hub/models/rope.h"

#include <ATen/ATen.h>

#include <numbers>

#include "torchsmash/hub/models/layer_steps.h"

namespace torchsmash::hub {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

/// Returns the share of its own speed that each pair keeps. Llama 3 slows those that complete few
/// turns within its original context.
at::Tensor llama3_shares(const Settings& rope, const Rotary& rotary) {
  const at::Tensor turns = rotary.plain * rotary.original_context / kTurn;
  const double low = rope.number("low_freq_factor");
  return ((turns - low) / (rope.number("high_freq_factor") - low)).clamp(0, 1);
}

/// YaRN (Peng et al. 2023) does the same, with shares that are linear in a pair's index.
at::Tensor yarn_shares(const Settings& rope, const Rotary& rotary) {
  const auto pairs = static_cast<double>(rotary.plain.numel());
  const auto pair_with = [&](double turns) {
    return pairs * std::log(static_cast<double>(rotary.original_context) / (turns * kTurn)) /
           std::log(rotary.base);
  };
  double first = pair_with(rope.number("beta_fast", 32));
  double last = pair_with(rope.number("beta_slow", 1));
  if (rope.flag("truncate", true))
    std::tie(first, last) = std::pair(std::floor(first), std::ceil(last));
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double width = last == first ? 1e-3 : last - first;
  return 1 - ((at::arange(rotary.plain.numel(), at::kFloat) - first) / width).clamp(0, 1);
}

double yarn_gain(const Settings& rope, double factor) {
  const auto gain = [&](double slope) { return 1 + 0.1 * slope * std::log(std::max(1.0, factor)); };
  const bool is_ratio = rope.has("mscale") && rope.has("mscale_all_dim");
  return rope.number(
      "attention_factor",
      is_ratio ? gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim")) : gain(1));
}

}  // namespace

Rotary::Rotary(const Settings& rope, int64_t head_size, double usual_base, int64_t context_length)
    : type(rope.choice(rope.has("rope_type") ? "rope_type" : "type",
                       {"default", "linear", "llama3", "yarn"})),
      base(rope.number("rope_theta", usual_base)),
      original_context(rope.size("original_max_position_embeddings", context_length)),
      plain(at::pow(base, at::arange(0, head_size, 2, at::kFloat) / head_size).reciprocal()),
      frequencies(plain) {
  rope.require("partial_rotary_factor", 1);
  if (type == "default") return;
  factor = rope.number("factor");
  frequencies = plain / factor;
  if (type == "llama3") frequencies = at::lerp(frequencies, plain, llama3_shares(rope, *this));
  if (type != "yarn") return;
  frequencies = at::lerp(frequencies, plain, yarn_shares(rope, *this));
  gain = yarn_gain(rope, factor);
  const Settings none(nlohmann::json::object());
  has_usual_yarn =
      gain == yarn_gain(none, factor) && yarn_shares(rope, *this).equal(yarn_shares(none, *this));
}

Rope::Rope(const at::Tensor& frequencies, double gain, const at::Tensor& positions,
           const at::Tensor& states) {
  const at::Tensor angles = positions.to(at::kFloat).view({-1, 1, 1, 1}) * frequencies;
  const auto amplified = [gain](const at::Tensor& wave) { return gain == 1 ? wave : wave * gain; };
  sin_ = amplified(angles.sin());
  cos_ = amplified(angles.cos()).to(states.options());
  signed_sin_ = at::cat({-sin_, sin_}, -2).to(states.options());
}

at::Tensor Rope::operator()(const at::Tensor& x) const {
  if (takes_fused_steps(x)) {
    fused_rope(x, cos_, sin_);
    return x;
  }
  const at::Tensor halves = x.view({x.size(0), x.size(1), x.size(2), 2, -1});
  return (halves * cos_).addcmul_(halves.flip(-2), signed_sin_).view(x.sizes());
}

}  // namespace torchsmash::hub
