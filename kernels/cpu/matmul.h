// Products of activations with a packed matrix: y = x W^T + bias.
//
// Nothing here allocates or starts a thread. The caller hands each thread its own outputs.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/cpu/panels.h"

namespace torchsmash::kernels {

/// The most inputs of one call. All are taken through each panel, so they should fit the L2 cache.
inline constexpr int64_t kInputsPerPass = 128;

/// A block of activations rounded to 8 bits. `codes[i]` is `x[i] * (127 / peak)` rounded half to
/// even, and `scale` is `peak / 127`.
///
/// `peak` is the block's largest magnitude, raised where a weight's codes need headroom. Without
/// VNNI, x86 sums the products of two neighbours in 16 bits, and the headroom keeps such sums from
/// saturating. All instruction sets leave it, so that they give the same results.
/// - For levels of 8 bits, the codes of `x[2i]` and `x[2i + 1]` add up to at most 126 in magnitude,
///   before rounding.
/// - For 5 or 6 bits, a 16-bit sum takes every other pair of the block. The positive codes among
///   those add up to at most 2^(15 - bits) before rounding, and so do the negative ones.
/// - For 7 bits, the same holds within each half of the block, with a limit of 254.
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

/// Copies `count` inputs of `layout.columns` floats to rows that are `stride` apart, with zeros
/// where the weight's groups have padding. `matmul_float` reads a stride of
/// `padded_row_floats(layout)`.
void pad_activations(const PanelLayout& layout, const float* x, int64_t count, float* padded,
                     int64_t stride);

/// The rounded inputs of a matmul. With tables of offsets they are the patches of a rounded image,
/// which makes an indirect convolution: block b of input i is block `starts[i] + blocks[b]` of `x`.
struct RoundedInputs {
  const std::byte* x = nullptr;
  int64_t count = 0;
  bool is_static = false;  ///< They were rounded with a given step, and so have no headroom.
  const int64_t* starts = nullptr;  ///< Both tables are null for consecutive inputs.
  const int64_t* blocks = nullptr;
};

/// Statically quantized inputs, whose values are `step * (code - zero_point)`. With tables of
/// offsets they are the patches of an image: columns 4q to 4q + 3 of input i start at
/// `x[starts[i] + quads[q]]`. An input is read up to a whole number of quads.
struct StaticInputs {
  const uint8_t* x = nullptr;
  int64_t count = 0;
  int64_t stride = 0;               ///< From one input to the next, where there are no tables.
  const int64_t* starts = nullptr;  ///< Both tables may be null.
  const int64_t* quads = nullptr;
  float step = 1;
  int zero_point = 0;
  const float* steps = nullptr;  ///< If set, a further factor of `step` for each input.
};

/// The zero point of the codes of `KernelSet::round_token`.
inline constexpr int kTokenZeroPoint = 128;

/// Whether the static GEMM takes the weight: it has one scale a row, and no sum can overflow.
constexpr bool supports_static(const PanelLayout& layout) {
  return layout.has_codes() && layout.order == Order::kDense &&
         layout.levels == Levels::kCentered && layout.groups() == 1 && layout.columns <= 1 << 16;
}

/// The static GEMM unpacks so many rows into a tile, and finishes so many inputs together.
inline constexpr int64_t kStaticTileRows = 64;
inline constexpr int64_t kStaticBatch = 48;
inline constexpr int64_t kStaticTileHeadBytes = 8 * kStaticTileRows + kLineBytes;

/// Without VNNI, a tile may need as much room again, to keep its 16-bit sums from overflowing.
constexpr int64_t static_tile_quads(const PanelLayout& layout) {
  return layout.padded_columns() / 2;
}
constexpr int64_t static_tile_bytes(const PanelLayout& layout) {
  return kStaticTileHeadBytes +
         round_up(static_tile_quads(layout) * (4 * kStaticTileRows + 8), kLineBytes);
}

/// Where the static GEMM unpacks a weight.
struct StaticTiles {
  std::span<std::byte> memory;  ///< Aligned to 64 bytes, and with room for at least one tile.
  /// Whether the memory holds all the rows already. That is so after a call that had room for them,
  /// and differed only in the place and the number of its inputs and outputs.
  bool are_filled = false;
};

struct Activation {
  enum class Kind {
    kNone,
    kClamp,
    kLeakyRelu,
    kGelu,
    kTanhGelu,
    kSilu,
    kSigmoid,
    kHardSwish,
    kHardSigmoid
  };

  Kind kind = Kind::kNone;
  float low = 0;  ///< The lower bound of `kClamp`, or the slope of `kLeakyRelu`.
  float high = 0;
};

/// A residual in a static quantization, whose values are `steps * (code - zero_point)`.
struct CodeResidual {
  const uint8_t* data = nullptr;  ///< Laid out like `y`, or null.
  const float* steps = nullptr;   ///< Laid out like the bias.
  int zero_point = 0;
};

/// What a kernel does to its sums before it stores them:
/// `y = activation(scales * sums + bias + residual)`.
struct Epilogue {
  const float* scales = nullptr;    ///< Laid out like the bias, or null.
  const float* residual = nullptr;  ///< Laid out like `y`, or null.
  Activation activation = {};
  bool adds_residual_last = false;  ///< The residual is added after the activation instead.
  CodeResidual code_residual = {};  ///< In place of `residual`.

  /// Whether it is `clamp(scales * sums + bias)`, with bounds that may be infinite.
  constexpr bool is_clamped_affine() const {
    return activation.kind <= Activation::Kind::kClamp && residual == nullptr &&
           code_residual.data == nullptr;
  }
};

inline constexpr int kHighestWideCode = 32767;

/// Results in the static quantization of the layer that reads them next:
/// `code = clamp(round(y * factor + zero_point), 0, highest)`.
struct CodeOutput {
  uint8_t* data = nullptr;         ///< Laid out like `y`, or null.
  const float* factors = nullptr;  ///< Laid out like the bias.
  int zero_point = 0;
  int highest = 255;
  std::atomic<bool>* has_nan = nullptr;  ///< It is set if a result is NaN, which has no code.

  /// Whether each code takes two bytes.
  constexpr bool are_wide() const { return highest > 255; }
};

/// The part of the product that one call computes.
struct Output {
  Range rows;                   ///< Of the weight. Any range works; whole panels waste nothing.
  const float* bias = nullptr;  ///< For `rows.begin` onwards, or null.
  float* y = nullptr;           ///< Where the first input's result for `rows.begin` goes.
  int64_t stride = 0;           ///< From one input's results to the next one's.

  /// If `skips_columns`, only this share of the columns counts, so that threads can split them.
  /// The epilogue of a share must be empty.
  int part = 0;
  int parts = 1;
  Epilogue epilogue = {};
  CodeOutput codes = {};  ///< With these, `y` may be null, unless `skips_columns`.

  /// Returns the output for `some` of the rows, and for the inputs from `input` on.
  constexpr Output narrowed(Range some, int64_t input = 0) const {
    const auto skip = [&]<typename Element>(Element*& array, int64_t more) {
      if (array != nullptr) array += some.begin - rows.begin + more;
    };
    Output result = *this;
    result.rows = some;
    skip(result.bias, 0);
    skip(result.epilogue.scales, 0);
    skip(result.y, input * stride);
    skip(result.epilogue.residual, input * stride);
    skip(result.epilogue.code_residual.data, input * stride);
    skip(result.epilogue.code_residual.steps, 0);
    for (int byte = codes.are_wide() ? 2 : 1; byte > 0; --byte)
      skip(result.codes.data, input * stride);
    skip(result.codes.factors, 0);
    return result;
  }
};

/// Whether a product leaves the columns unread whose input is zero.
constexpr bool skips_columns(const PanelLayout& layout, bool rounds_inputs, int64_t count) {
  return count == 1 && layout.is_by_column() && layout.levels != Levels::kTable &&
         rounds_inputs == layout.has_codes();
}

/// Whether every level is an integer that fits a byte, and there is no mask.
bool supports_int8(const PanelLayout& layout);

}  // namespace torchsmash::kernels
