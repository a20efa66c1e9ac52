#pragma once

#include <string>
#include <vector>

namespace torchsmash {

/// An activation tensor. It is stored at the highest precision that any of its readers needs.
struct Activation {
  std::string name;  ///< For messages.
  double elements = 0;
  int bits = 32;                ///< The width of its dtype.
  std::vector<size_t> readers;  ///< Layer indices. Empty if any other op reads it too.
};

/// The activations of one call and, for each step, the indices of those that are live together.
struct Liveness {
  std::vector<Activation> tensors;
  std::vector<std::vector<size_t>> cuts;
};

}  // namespace torchsmash
