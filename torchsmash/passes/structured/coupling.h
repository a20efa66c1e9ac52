// Describes which axes of which tensors must lose the same channels.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "torchsmash/model/layers.h"

namespace torchsmash {

/// The obstacle of channels that the model returns.
inline constexpr const char* kAreOutputs = "are the model's output";

/// Channels that are removed or kept together in all the tensors that they pass through.
struct ChannelGroup {
  int64_t size = 0;
  std::string obstacle;  ///< Why none may be removed, worded to follow "they"; or empty.
};

/// A group along an axis. After a `flatten`, each channel has several elements in a row.
struct ChannelSpan {
  size_t group = 0;
  int64_t repeat = 1;
};

/// An axis has several spans after a `cat`.
using ChannelSpans = std::vector<ChannelSpan>;

/// An axis of a parameter or buffer.
struct Member {
  enum class Part {
    kProducer,  ///< A layer's outputs.
    kConsumer,  ///< A layer's inputs.
    kFollower,  ///< A bias, or a part of a norm.
  };

  size_t layer = 0;
  int64_t axis = 0;
  Part part = Part::kFollower;
  ChannelSpans spans;
};

struct Coupling {
  std::vector<ChannelGroup> groups;
  std::vector<Member> members;
  std::vector<int64_t> macs;  ///< The multiply-accumulates of each layer.
};

/// Follows the channels through all ops of one call. An op that is not known to keep channels apart
/// is an obstacle. Sizes that the model's code fixes cannot be seen this way.
Coupling trace_channels(const Model& model, const std::vector<Layer>& layers,
                        const std::vector<at::Tensor>& inputs);

}  // namespace torchsmash
