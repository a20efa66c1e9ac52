#pragma once

#include <string>
#include <vector>

namespace torchsmash {

/// A tensor is stored as finely as any of its readers needs.
struct Activation {
  std::string name;  ///< For messages.
  double elements = 0;
  int bits = 32;                ///< Of its own type.
  std::vector<size_t> readers;  ///< Layers. Empty if anything else reads it too.
};

/// The activations of one call, and for each moment those that are alive together.
struct Liveness {
  std::vector<Activation> tensors;
  std::vector<std::vector<size_t>> cuts;
};

}  // namespace torchsmash
