#pragma once

#include <optional>

#include "torchsmash/graph/graph.h"
#include "torchsmash/torchscript/graphs.h"

namespace torchsmash {

/// A TorchScript method without control flow, as a `Graph`. The graph's inputs are the method's
/// arguments, then the attributes that it reads, and then its constant tensors.
struct LoweredMethod {
  /// An attribute of the module that is the graph's input `owner`.
  struct Attribute {
    size_t owner = 0;
    size_t slot = 0;
  };

  Graph graph;
  std::vector<Attribute> attributes;
  c10::Stack constants;

  /// Returns the graph's inputs for the method's arguments, of which the first is the module.
  c10::Stack inputs_for(c10::ArrayRef<c10::IValue> arguments) const;

  /// Returns, for each input, whether it comes from the module.
  std::vector<bool> held_inputs() const;
};

/// Returns nothing for a method with branches, loops, forks, or writes to attributes or containers.
std::optional<LoweredMethod> lower_method(jit::Graph& method);

}  // namespace torchsmash
