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

/// The most inputs of one call. All are taken through each panel, so they should fit the L2 cache.
inline constexpr int64_t kInputsPerPass = 128;

/// A block of activations rounded to 8 bits. With `peak` the block's largest magnitude,
/// `codes[i]` is `x[i] * (127 / peak)` rounded half to even, and `scale` is `peak / 127`.
///
/// Integer sums start from the bits of 1.5 * 2^23. Read as a float, the result is that number plus
/// the sum, and one fused multiply-add both converts and scales it. For that to be exact, `scale`
/// lacks its last two bits, and `peak` must be below 1e33.
template <int Block>
struct RoundedBlock {
  std::array<int8_t, Block> codes;
  int32_t start;  ///< Those bits, less the sum of `codes` times the weight's code of zero.
  float scale;    ///< Not finite if any activation is not, which carries over to the outputs.
  float undo;     ///< -1.5 * 2^23 * scale.
  float sum;      ///< Of the rounded values. Zero points and offsets multiply this alone.
};

constexpr int64_t rounded_block_bytes(const PanelLayout& layout) { return layout.block() + 16; }
constexpr int64_t rounded_row_bytes(const PanelLayout& layout) {
  return layout.blocks() * rounded_block_bytes(layout);
}

/// One line more than it takes keeps neighbouring inputs out of the same set of a cache.
constexpr int64_t padded_row_floats(const PanelLayout& layout) {
  return layout.padded_columns() + kLineLanes;
}

/// Copies an input of `layout.columns` floats to `padded_row_floats(layout)`, with zeros where the
/// weight's groups have padding.
void pad_activations(const PanelLayout& layout, const float* x, float* padded);

/// The most padded columns of a depthwise convolution's weight.
inline constexpr int64_t kMaxTaps = 128;

/// Where the inputs of a convolution lie: those of tap t of position p at `x + starts[p] +
/// taps[t]`.
struct Windows {
  const float* x = nullptr;
  std::span<const int64_t> starts;
  std::span<const int64_t> taps;
};

/// The part of the product that one call computes.
struct Output {
  Range rows;                   ///< Of the weight. Any range works; whole panels waste nothing.
  const float* bias = nullptr;  ///< For `rows.begin` onwards, or null.
  float* y = nullptr;           ///< Where the first input's result for `rows.begin` goes.
  int64_t stride = 0;           ///< From one input's results to the next one's.

  /// If `skips_columns`, only this share of the columns counts, so that threads can split them.
  int part = 0;
  int parts = 1;

  /// The same for `some` of its rows, and for the inputs from `input` on.
  constexpr Output narrowed(Range some, int64_t input = 0) const {
    const int64_t skipped = some.begin - rows.begin;
    return {some,
            bias == nullptr ? nullptr : bias + skipped,
            y + input * stride + skipped,
            stride,
            part,
            parts};
  }
};

/// Whether a product leaves the columns unread whose input is zero.
constexpr bool skips_columns(const PanelLayout& layout, bool rounds_inputs, int64_t count) {
  return count == 1 && layout.is_by_column() && layout.levels != Levels::kTable &&
         rounds_inputs == layout.has_codes();
}

/// The keys and values that one head attends to, each as [length][size].
struct Memory {
  const float* keys = nullptr;
  const float* values = nullptr;
  int64_t length = 0;
  int64_t size = 0;
};

/// The kernels of one instruction set.
struct KernelSet {
  std::string_view name;

  /// Rounds one input of `layout.columns` floats into `rounded_row_bytes(layout)` bytes. With a
  /// `step` and `shift` of zero, each block gets the scale that fits its peak.
  ///
  /// Otherwise the input has multiples of `step`, and stays exact: a code is `x / step - shift`,
  /// and must fit a signed byte. Products then lack those of a row of `step * shift`.
  void (*round_activations)(const PanelLayout& layout, const float* x, float step, int shift,
                            std::byte* rounded);

  /// Multiplies `count` consecutive rounded inputs. Needs `supports_int8(weight.layout)`.
  void (*matmul_int8)(const Panels& weight, const std::byte* rounded, int64_t count,
                      const Output& out);

  /// Multiplies `count` consecutive padded inputs, for any layout.
  void (*matmul_float)(const Panels& weight, const float* x, int64_t count, const Output& out);

  /// Multiplies row r, which has a column for each tap, with channel r of each window. It
  /// reads whole panels of channels, so the image needs `kPanelRows` floats to spare at its end.
  /// It takes no weight in `Order::kByRow`.
  void (*depthwise)(const Panels& weight, const Windows& windows, const Output& out);

  /// Writes the values of the given rows one after the other, exactly as `dequantize_row` does.
  void (*decode_rows)(const Panels& weight, std::span<const int64_t> rows, float* values);

  /// Copies the given rows and columns of `from`, whose rows are `from_stride` apart, transposed.
  void (*transpose)(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                    float* to, int64_t to_stride);

  /// `y = x / sqrt(mean(x^2) + epsilon) * weight`.
  void (*rms_norm)(std::span<const float> x, const float* weight, float epsilon, float* y);

  /// Turns each pair of `x[i]` and `x[i + x.size() / 2]` by its angle, in place.
  void (*rotate_pairs)(std::span<float> x, const float* cosines, const float* sines);

  /// `x = silu(x) * other`, in place.
  void (*silu_product)(std::span<float> x, const float* other);

  /// `y = softmax(keys query / sqrt(size))^T values`. `scores` is scratch for `memory.length`.
  void (*attend)(const float* query, const Memory& memory, float* scores, float* y);
};

/// Whether every level is an integer that fits a byte, and there is no mask.
bool supports_int8(const PanelLayout& layout);

/// The kernel sets that this CPU can run, fastest first.
std::span<const KernelSet> supported_kernel_sets();

}  // namespace torchsmash::kernels
