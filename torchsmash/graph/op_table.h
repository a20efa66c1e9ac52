// What the library knows about each ATen op, in one table.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "torchsmash/graph/role.h"

namespace torchsmash {

/// How an op uses a weight.
struct WeightArgument {
  size_t place;
  Role kind;
  int64_t output_axis = 0;
};

/// How an op's multiply-accumulates are counted. `kAddMatmul` takes an addend first, and then the
/// two matrices.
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
  kMixed,  ///< The op is not known to keep channels separate.
  kLinear,
  kMatmul,
  kAddMatmul,
  kConvolution,
  kWrappedConvolution,  ///< The op calls `convolution`, which is traced instead.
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
  bool is_epilogue = false;   ///< A runtime can fuse the op into the producer of its input.
  bool keeps_layout = false;  ///< The op accepts any memory layout, and preserves it.
  bool reads_stack = false;   ///< A mixture of experts may read its stacked weights with it.
};

/// Looks an op up by name, with or without "aten::". An op that is not in the table gets the
/// defaults.
const OpInfo& op_info(std::string_view name);

/// Returns the out-of-place name of an op: "relu" for "relu_".
inline std::string_view out_of_place(std::string_view name) {
  return name.substr(0, name.size() - name.ends_with('_'));
}

}  // namespace torchsmash
