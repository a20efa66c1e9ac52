// The options that say how a weight is quantized, which most quantizers share.
#pragma once

#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/algorithms/common/weight_work.h"

namespace torchsmash {

template <typename Options>
void declare_format(OptionList& list, Options& options, int bits = 4, int64_t group_size = 32) {
  list.add("bits", options.bits, bits, "bits per weight", {2, 8});
  list.add("group_size", options.group_size, group_size, "weights that share a scale",
           {1, INT64_MAX, {"row"}});
  if constexpr (requires { options.symmetric; }) {
    list.add("symmetric", options.symmetric, "false adds a zero point to each group");
    list.add("offset", options.offset, "true adds a float offset to each group");
    list.add("codebook", options.codebook, "non-uniform levels for 4 bits, or a trellis for 2 to 5",
             {.words = {"none", "nf4", "iq4_nl", "trellis"}});
    list.add("format", options.format, "a ggml format", {.words = {"none", "q4_0", "q8_0"}});
  }
  list.add("activations", options.activations, "int8 quantizes activations dynamically, for speed",
           {.words = {"int8", "float"}});
  list.add("head_bits", options.head_bits, 8, "bits for a language model's output layer", {2, 8});
}

/// `Algorithm::imply` for an algorithm that uses `declare_format`.
void imply_quantization(nlohmann::json& options);

/// `Algorithm::quantization` for an algorithm that uses `declare_format`. A struct without a
/// `symmetric` field gets float offsets.
template <typename Options>
Quantization quantization_of(const Options& options) {
  Grid grid = Grid::kOffset;
  if constexpr (requires { options.symmetric; }) {
    grid = options.offset                                ? Grid::kOffset
           : options.format == Rtn::Format::kQ4_0        ? Grid::kGgmlQ4
           : options.format == Rtn::Format::kQ8_0        ? Grid::kGgmlQ8
           : options.codebook == Rtn::Codebook::kNf4     ? Grid::kNf4
           : options.codebook == Rtn::Codebook::kIq4Nl   ? Grid::kIq4Nl
           : options.codebook == Rtn::Codebook::kTrellis ? Grid::kTrellis
           : options.symmetric                           ? Grid::kSymmetric
                                                         : Grid::kZeroPoint;
  }
  return {{grid, *options.bits, *options.group_size}, options.activations, *options.head_bits};
}

}  // namespace torchsmash
