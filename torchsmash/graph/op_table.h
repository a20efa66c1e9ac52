// What the library knows about each ATen op, in one table.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace torchsmash {

/// How an op uses a weight.
enum class LayerKind { kLinear, kConvolution, kLookup, kAttention, kRecurrent };

struct WeightArgument {
  size_t place;
  LayerKind kind;
  int64_t output_axis = 0;
};

/// How an op's multiply-accumulates are counted. `kAddMatmul` has its factors after an addend.
enum class Macs {
  kNone,
  kLinear,
  kMatmul,
  kAddMatmul,
  kConvolution,
  kAttention,
  kFusedAttention,
  kRecurrent
};

/// What an op does to the channels of its input, for structured pruning.
enum class Channels {
  kMixed,  ///< It is not known to keep them apart.
  kLinear,
  kMatmul,
  kAddMatmul,
  kConvolution,
  kWrappedConvolution,  ///< It calls `convolution`, which is followed in its place.
  kEncoderLayer,
  kPerChannel,
  kElementwise,
  kUnchanged,
  kSpatial,
  kPadded,
  kAlongAxis,
  kSliced,
  kReduced,
  kTransposed,
  kPermuted,
  kReshaped,
  kConcatenated,
};

struct OpInfo {
  std::vector<WeightArgument> weights = {};
  Macs macs = Macs::kNone;
  Channels channels = Channels::kMixed;
  bool is_epilogue = false;   ///< A runtime can apply it while it writes the tensor before.
  bool keeps_layout = false;  ///< It gives the same values for any memory layout, and keeps that.
  bool reads_stack = false;   ///< A mixture of experts may read its stacked matrices with it.
};

/// By the op's name, with or without "aten::". An op that is not in the table gets the defaults.
const OpInfo& op_info(std::string_view name);

/// "relu_" becomes "relu".
inline std::string_view out_of_place(std::string_view name) {
  return name.substr(0, name.size() - name.ends_with('_'));
}

}  // namespace torchsmash
