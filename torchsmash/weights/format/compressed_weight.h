#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

namespace torchsmash {

/// The precision of the input activations of a quantized layer.
enum class Activations {
  kInt8,   ///< Dynamic per-block int8 quantization: faster, and slightly less accurate.
  kFloat,  ///< Weight-only quantization: the activations stay in floating point.
};

/// N:M sparsity: `kept` of every `run` consecutive inputs are kept. Both are zero if there is no
/// pattern.
struct NmPattern {
  int kept = 0;
  int run = 0;

  bool operator==(const NmPattern&) const = default;
};

/// Static per-tensor quantization of a layer's inputs to `step * (code - zero_point)`, with codes
/// of 2 to 8 bits.
struct InputRange {
  int bits = 0;  ///< Zero disables static quantization.
  float step = 0;
  int zero_point = 0;
  bool serves_skips = false;  ///< A residual sum may read the codes in place of the inputs.

  bool operator==(const InputRange&) const = default;
};

/// A compressed weight in the machine-independent form that algorithms produce and files store.
///
/// The weight is seen as a matrix with one row for each output:
/// `weight.permute(axes).reshape({rows(), columns()})`. Its values are floats, or integer codes
/// from group-wise quantization along each row. The parts that are defined determine how a code is
/// dequantized:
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
/// are exactly zero. `values` is then one-dimensional, with the rows concatenated and each padded
/// to a whole byte. Groups still count all columns.
///
/// Before the matmul, a layer's inputs may go through thresholds, per-channel scales, a Hadamard
/// rotation and static quantization, in that order. All of these apply along the input channels,
/// `shape[axes.back()]`.
///
/// With low-rank factors, `low_rank_up * low_rank_down` is added to the matrix. A weight of 0
/// `bits` has no `values`, and is that product alone.
struct CompressedWeight {
  std::vector<int64_t> shape;
  std::vector<int64_t> axes;  ///< A permutation; the output axis is first.

  at::Tensor values;       ///< uint8 [rows, ceil(columns * bits / 8)], or floats [rows, columns].
  int bits = 16;           ///< 2 to 8 for codes, 16 for f16 and bf16, 32 for f32.
  int64_t group_size = 0;  ///< For codes, 1 to `columns()`. A row's last group may be short.
  at::Tensor scales;       ///< f16 or f32 [rows, groups].
  at::Tensor zero_points;  ///< uint8 [rows, ceil(groups * bits / 8)].
  at::Tensor offsets;      ///< Like `scales`.
  at::Tensor codebook;     ///< f32 [16], for 4 bits; or the two tables of a trellis.

  Activations activations = Activations::kInt8;

  at::Tensor bitmask;  ///< uint8 [rows, ceil(columns / 8)]; a bit is set for each stored element.

  /// uint8 [rows, ceil(runs * kept * log2(run) / 8)], packed like codes: the indices of each run's
  /// `kept` elements, in ascending order. In a short last run, indices past the row's end are
  /// padding.
  at::Tensor positions;
  NmPattern pattern;  ///< Set with `positions`. A run has 2, 4, 8 or 16 elements.

  /// f32 [1], or one for each channel of the input. Inputs of smaller magnitude become zero.
  at::Tensor input_thresholds;
  at::Tensor input_scales;  ///< f16 [channels]; none is zero.

  /// Zero, or a power of two: blocks of this many channels are multiplied by Sylvester's Hadamard
  /// matrix over `sqrt(rotation)`.
  int64_t rotation = 0;
  InputRange input_range;
  at::Tensor output_bias;  ///< f32 [rows], added to the layer's outputs.

  at::Tensor low_rank_up;    ///< f16 [rows, rank].
  at::Tensor low_rank_down;  ///< f16 [rank, columns].

  /// The name of the codec that dequantizes the codes. It is empty for the four above. With
  /// "trellis", a code's level also depends on the rows before it; see kernels/cpu/trellis.h.
  std::string codec = {};

  int64_t rows() const;
  int64_t columns() const;

  /// Returns the total size of the parts in a file.
  int64_t bytes() const;

  /// Returns a short name, such as "q4_0", "int3-g64-zp", "bf16", "int4-g128+2:4" or "q4_0+rank16".
  std::string format() const;

  /// Throws `Error` unless the parts fit each other as described above, and are finite.
  void validate() const;

  /// Returns the values as float32, in `shape`, with the input scales and the rotation folded in.
  at::Tensor dequantize() const;
};

}  // namespace torchsmash
