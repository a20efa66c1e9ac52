// The choice of one option for each layer, as plain numbers.
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "torchsmash/analysis/liveness.h"
#include "torchsmash/config/plan.h"

namespace torchsmash {

/// Of one way to store one layer.
struct Cost {
  double loss = 0;
  double bytes = 0;
  double bops = 0;
  double milliseconds = 0;
  int input_bits = 0;  ///< Zero if it reads its inputs as they are.
};

using Choice = std::vector<size_t>;  ///< An option of each layer.

struct Limits {
  double weights = INFINITY;
  double largest_activation = INFINITY;
  double peak_activations = INFINITY;
  double total = INFINITY;
  double bops = INFINITY;
  double milliseconds = INFINITY;
};

struct Problem {
  std::vector<std::string> names;
  std::vector<std::vector<Cost>> layers;  ///< Each has one or more options.
  Cost rest;                              ///< Of all that is no layer.
  Liveness activations;
  std::vector<bool> is_searched = {};  ///< For messages, like the names.

  /// Such as `sum(choice, &Cost::loss)`.
  double sum(const Choice& choice, double Cost::* part) const;

  /// For each layer, the option with the least of that part.
  Choice least(double Cost::* part) const;

  Utilization utilization(const Choice& choice) const;
  bool fits(const Choice& choice, const Limits& limits) const;

  /// Throws if one of the limits alone is out of reach, with the least value and what holds it up.
  /// It leaves out the total, whose least takes the solver.
  void check_reachable(const Limits& limits) const;

  /// The layers that are largest in `part` under `choice`, with their shares.
  std::string largest_shares(const Choice& choice, double Cost::* part) const;
};

/// The bits that `tensor` needs for an option of one of its readers.
inline int bits_for(const Activation& tensor, const Cost& option) {
  return option.input_bits == 0 ? tensor.bits : std::min(option.input_bits, tensor.bits);
}

}  // namespace torchsmash
