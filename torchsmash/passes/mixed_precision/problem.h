// Mixed precision as a multiple-choice knapsack problem: each layer takes one option.
#pragma once

#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "torchsmash/analysis/liveness.h"
#include "torchsmash/config/plan.h"

namespace torchsmash {

/// The costs of one way to store one layer.
struct Cost {
  double loss = 0;
  double bytes = 0;
  double bops = 0;
  double milliseconds = 0;
  int input_bits = 0;  ///< The bits of static activation quantization, or zero for none.
};

using Choice = std::vector<size_t>;  ///< The index of an option for each layer.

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
  Cost rest;                              ///< The cost of everything other than the layers.
  Liveness activations;
  std::vector<bool> is_searched = {};  ///< For messages, like the names.

  /// Sums one part of the costs, as in `sum(choice, &Cost::loss)`.
  double sum(const Choice& choice, double Cost::* part) const;

  /// Chooses for each layer the option that minimizes `part`.
  Choice least(const std::function<double(const Cost&)>& part) const;

  Utilization utilization(const Choice& choice) const;
  bool fits(const Choice& choice, const Limits& limits) const;

  /// Throws if one of the limits alone cannot be met, with the least possible value and its cause.
  /// It skips the total, whose minimum needs the solver.
  void check_reachable(const Limits& limits) const;

  /// Lists the layers that are largest in `part` under `choice`, with their percentages.
  std::string largest_shares(const Choice& choice, double Cost::* part) const;
};

/// The bits that `tensor` needs for an option of one of its readers.
inline int bits_for(const Activation& tensor, const Cost& option) {
  return option.input_bits == 0 ? tensor.bits : std::min(option.input_bits, tensor.bits);
}

}  // namespace torchsmash
