#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

namespace torchsmash {

/// The precision in which a kernel reads the inputs of a layer with codes.
enum class Activations {
  kInt8,   ///< Rounded to 8 bits in small blocks at run time: faster, and slightly less exact.
  kFloat,  ///< As they are.
};

/// N:M sparsity: `kept` of every `run` consecutive inputs stay. Both are zero for no such pattern.
struct NmPattern {
  int kept = 0;
  int run = 0;

  bool operator==(const NmPattern&) const = default;
};

/// Fixed levels for a layer's inputs: `step * (code - zero_point)`, for codes of 2 to 8 bits.
struct InputRange {
  int bits = 0;  ///< Zero for no such range.
  float step = 0;
  int zero_point = 0;

  bool operator==(const InputRange&) const = default;
};

/// A weight as algorithms produce it and files store it, the same on every machine.
///
/// The weight is seen as a matrix with one row for each output:
/// `weight.permute(axes).reshape({rows(), columns()})`. Its values are floats, or codes in
/// groups along each row. The parts that are defined say what a code stands for:
///
///     scales alone       scale * (code - 2^(bits - 1))
///     with zero_points   scale * (code - zero_point)
///     with offsets       scale * code + offset
///     with codebook      scale * codebook[code]
///
/// Codes and zero points are packed from the lowest bit of each row's first byte, crossing bytes,
/// and each row is padded to a whole byte. The 3-bit codes 1, 2, 7 are the bytes 0xD1, 0x01.
///
/// With a `bitmask` or `positions`, `values` holds only the elements that they name, and all others
/// are exactly zero. It then has one axis: row follows row, each padded to a whole byte. Groups
/// still count all columns.
///
/// A layer's inputs may go through thresholds, scales, a rotation and a fixed range, in that order,
/// before they meet this matrix. All work along the input channels, `shape[axes.back()]`.
///
/// With factors, `low_rank_up * low_rank_down` is added to the matrix. A weight of 0 `bits` has no
/// `values`, and is that product alone.
struct CompressedWeight {
  std::vector<int64_t> shape;
  std::vector<int64_t> axes;  ///< A permutation; the output axis is first.

  at::Tensor values;       ///< uint8 [rows, ceil(columns * bits / 8)], or floats [rows, columns].
  int bits = 16;           ///< 2 to 8 for codes, 16 for f16 and bf16, 32 for f32.
  int64_t group_size = 0;  ///< For codes, 1 to `columns()`. A row's last group may be short.
  at::Tensor scales;       ///< f16 or f32 [rows, groups].
  at::Tensor zero_points;  ///< uint8 [rows, ceil(groups * bits / 8)].
  at::Tensor offsets;      ///< Like `scales`.
  at::Tensor codebook;     ///< f32 [16], for 4 bits.

  Activations activations = Activations::kInt8;

  at::Tensor bitmask;  ///< uint8 [rows, ceil(columns / 8)]; a bit is set for each stored element.

  /// uint8 [rows, ceil(runs * kept * log2(run) / 8)], packed like codes: each run's `kept` places,
  /// in rising order. In a short last run, places past the row's end are padding.
  at::Tensor positions;
  NmPattern pattern;  ///< With `positions`. A run has 2, 4, 8 or 16 elements.

  /// f32 [1], or one for each channel of the input. Inputs of smaller magnitude become zero.
  at::Tensor input_thresholds;
  at::Tensor input_scales;  ///< f16 [channels]; none is zero.

  /// Zero, or a power of two: blocks of so many channels are multiplied by Sylvester's Hadamard
  /// matrix over `sqrt(rotation)`.
  int64_t rotation = 0;
  InputRange input_range;
  at::Tensor output_bias;  ///< f32 [rows], added to the layer's outputs.

  at::Tensor low_rank_up;    ///< f16 [rows, rank].
  at::Tensor low_rank_down;  ///< f16 [rank, columns].

  /// The name of the codec that says what a code stands for. Empty for the four above.
  std::string codec = {};

  int64_t rows() const;
  int64_t columns() const;

  /// The size of all parts in a file.
  int64_t bytes() const;

  /// A short name, such as "q4_0", "int3-g64-zp", "bf16", "int4-g128+2:4" or "q4_0+rank16".
  std::string format() const;

  /// Throws `Error` unless the parts fit each other as described above, and are finite.
  void validate() const;

  /// The values as float32, in `shape`, with the input scales and the rotation folded in.
  at::Tensor dequantize() const;
};

}  // namespace torchsmash
