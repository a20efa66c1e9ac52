#pragma once

#include <string>
#include <string_view>

#include "kernels/cpu/panels.h"
#include "torchsmash/weights/format/compressed_weight.h"
#include "torchsmash/weights/format/decoder_source.h"

namespace torchsmash {

/// Defines how a weight's integer codes are dequantized. Each codec is a file in `codecs/`.
struct Codec {
  std::string name;

  /// The one part that it has besides `values` and `scales`; null for none.
  at::Tensor CompressedWeight::* part = nullptr;

  /// The kernels' layout for it. `kZeroPoint` reads `zero_points`, `kOffset` reads `offsets`,
  /// `kTable` reads `table`, and `kTrellis` reads `codebook`.
  kernels::Levels levels;

  /// For `kTable`, the float32 level of each of the 16 codes.
  at::Tensor (*table)(const CompressedWeight&) = nullptr;

  /// Throws unless the bits and `part` are right. The scales are checked already. May be null.
  void (*validate)(const CompressedWeight&) = nullptr;

  /// The start of `CompressedWeight::format`, such as "int4-g32-zp", in which `group` is "-g32".
  std::string (*format)(const CompressedWeight&, const std::string& group);

  /// Dequantizes float32 `codes` [rows, columns] in place. `rows` has the parts of those rows,
  /// which start at a multiple of `kernels::kTrellisRows`.
  void (*decode)(const CompressedWeight& rows, const at::Tensor& codes);

  /// Emits the dequantization as stock TorchScript, for codes [rows, groups, group size] in `w`.
  void (*emit)(const CompressedWeight&, DecoderSource& source);
};

/// Returns null for an unknown name.
const Codec* find_codec(std::string_view name);

/// The codec that the weight names, or else the one that its parts imply. Throws for an unknown
/// name.
const Codec& codec_of(const CompressedWeight& weight);

/// Adds a codec to the built-in ones. No other thread may use the library meanwhile.
void register_codec(Codec codec);

/// `Codec::table` of the weight; undefined if its levels are uniform.
at::Tensor level_table(const CompressedWeight& weight);

/// Expands a per-group part [rows, groups] to float32 [rows, columns].
at::Tensor by_column(const CompressedWeight& weight, const at::Tensor& by_group);

/// Throws unless the part has that shape and one of those types, and is finite and on the CPU.
void check_part(std::string_view name, const at::Tensor& part, at::IntArrayRef shape,
                at::ArrayRef<at::ScalarType> types);

}  // namespace torchsmash
