// The kernels of fused nodes. A fused node keeps the nodes that it replaces as its body. Its kernel
// looks at the actual tensors in each call, does the work of as many of those nodes as it can, and
// leaves the rest to the reference executor.
#pragma once

#include <c10/util/Synchronized.h>

#include "torchsmash/graph/executor.h"
#include "torchsmash/graph/optimized/static_link.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {

/// The operands of one node in a call, by the names in its schema.
class Operands {
 public:
  Operands(const Node& node, const Frame& frame) : node_(node), frame_(frame) {}

  const Node& node() const { return node_; }
  c10::IValue operator[](size_t place) const { return frame_.read(node_.operands[place]); }

  /// Returns None if the op has no such argument.
  c10::IValue operator[](std::string_view name) const;

  /// Returns an undefined tensor for anything else.
  at::Tensor tensor(std::string_view name) const;

  /// Returns a list of integers with one for each of `axes`, or nothing if any is below `least`.
  std::optional<std::vector<int64_t>> per_axis(std::string_view name, int64_t axes,
                                               int64_t least) const;

 private:
  const Node& node_;
  const Frame& frame_;
};

bool is_channels_last_image(const c10::IValue& value);

/// The product of a channels-last image with a factor for each channel of each sample.
struct Gate {
  /// Returns nothing for any other product.
  static std::optional<Gate> of(const Operands& product);

  /// Returns what `StaticLink::produce` does.
  at::Tensor apply(StaticLink* link) const;

  at::Tensor image;
  at::Tensor factors;
};

/// What the layers that read one value share during a call.
struct SharedQuantization : torch::CustomClassHolder {
  QuantizedInput input;
};

/// The result of the body's first `nodes` nodes.
struct Computed {
  size_t nodes = 0;
  at::Tensor result = {};
  at::Tensor previous =
      {};  ///< That of the node before the last of those, where the body gives it too.
};

class ConvolutionPlan;

/// Where a fused node leaves a plan for its next call.
using KeptPlan = c10::Synchronized<std::shared_ptr<ConvolutionPlan>>;

/// What a fused node shares with others during a call. Each but the first may be null.
struct Links {
  KeptPlan* plan = nullptr;              ///< With its own later calls.
  SharedQuantization* shared = nullptr;  ///< With the layers that read the same input.
  StaticLink* input = nullptr;
  StaticLink* output = nullptr;
  /// Those of a convolution's residuals, of a concatenation's parts, or of an image that a pooling
  /// reads beside convolutions.
  c10::SmallVector<const StaticLink*, 4> others = {};
  /// For attention, that of the last linear layer before it, which sets the precision.
  at::Tensor earlier_weight = {};

  bool has_codes() const { return input != nullptr && input->codes.defined(); }
};

using FusedKernel = Computed (*)(const Graph& body, const Frame& frame, const Links& links);

/// Runs a layer, and the nodes after it as its epilogue.
Computed run_linear(const Graph& body, const Frame& frame, const Links& links);

/// Does the same, or runs a block: a grouped convolution with one before it, one after it, or both,
/// each of which is a fused node.
Computed run_convolution(const Graph& body, const Frame& frame, const Links& links);

/// Runs a gate and the convolution that alone reads it. Each is a fused node.
Computed run_gated_convolution(const Graph& body, const Frame& frame, const Links& links);

Computed run_attention(const Graph& body, const Frame& frame, const Links& links);
Computed run_layer_norm(const Graph& body, const Frame& frame, const Links& links);

/// Runs a sum, perhaps a reshape, and the layer norm of the result.
Computed run_sum_and_norm(const Graph& body, const Frame& frame, const Links& links);

/// These four take a channels-last image. The product's other operand is a gate for each channel.
Computed run_max_pool(const Graph& body, const Frame& frame, const Links& links);
Computed run_average_pool(const Graph& body, const Frame& frame, const Links& links);
Computed run_global_average(const Graph& body, const Frame& frame, const Links& links);
Computed run_gate(const Graph& body, const Frame& frame, const Links& links);

/// Runs an epilogue on a channels-last image, or on several that it joins along their channels.
Computed run_elementwise(const Graph& body, const Frame& frame, const Links& links);

/// Whether the graph gives a convolution several groups.
inline bool is_grouped(const Node& convolution) {
  const c10::IValue& groups = convolution.operand("groups")->literal;
  return groups.isInt() && groups.toInt() > 1;
}

/// The places of a layer's input and weight among its operands.
inline size_t input_place(const Node& layer) { return layer.op == "addmm" ? 1 : 0; }
inline size_t weight_place(const Node& layer) { return input_place(layer) + 1; }

}  // namespace torchsmash
