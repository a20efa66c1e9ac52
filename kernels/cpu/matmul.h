// Products of activations with a packed matrix: y = x W^T + bias.
//
// Nothing here allocates or starts a thread. The caller hands each thread its own outputs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "kernels/cpu/panels.h"

namespace torchsmash::kernels {

/// Inputs taken through all panels before the next ones, so that they stay in the L2 cache.
inline constexpr int64_t kInputsPerPass = 64;

/// A block of activations rounded to 8 bits. With `peak` the block's largest magnitude,
/// `codes[i]` is `x[i] * (127 / peak)` rounded half to even, and `scale` is `peak / 127`.
template <int Block>
struct RoundedBlock {
  std::array<int8_t, Block> codes;
  float scale;  ///< Not finite if any activation is not, which carries over to the outputs.
  float sum;    ///< Of the rounded values. Zero points and offsets multiply this alone.
};

constexpr int64_t rounded_row_bytes(const PanelLayout& layout) {
  return layout.padded_columns() / layout.block() * (layout.block() + 8);
}

/// The part of the product that one call computes.
struct Output {
  Range rows;                   ///< Of the weight. Any range works; whole panels waste nothing.
  const float* bias = nullptr;  ///< For `rows.begin` onwards, or null.
  float* y = nullptr;           ///< Where the first input's result for `rows.begin` goes.
  int64_t stride = 0;           ///< From one input's results to the next one's.
};

/// The kernels of one instruction set.
struct KernelSet {
  std::string_view name;

  /// Rounds one input of `layout.columns` floats into `rounded_row_bytes(layout)` bytes.
  void (*round_activations)(const PanelLayout& layout, const float* x, std::byte* rounded);

  /// The same for an input of multiples of `step`, which stays exact: a code is `x / step - shift`,
  /// and must fit a signed byte. Products then lack those of a row of `step * shift`.
  void (*encode_activations)(const PanelLayout& layout, const float* x, float step, int shift,
                             std::byte* rounded);

  /// Multiplies `count` consecutive rounded inputs. Needs `supports_int8(weight.layout)`.
  void (*matmul_int8)(const Panels& weight, const std::byte* rounded, int64_t count,
                      const Output& out);

  /// Multiplies `count` consecutive float inputs, for any layout.
  void (*matmul_float)(const Panels& weight, const float* x, int64_t count, const Output& out);
};

/// Whether every level is an integer that fits a byte, and there is no mask.
bool supports_int8(const PanelLayout& layout);

/// The kernel sets that this CPU can run, fastest first.
std::span<const KernelSet> supported_kernel_sets();

}  // namespace torchsmash::kernels
