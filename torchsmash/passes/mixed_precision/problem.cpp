#include "torchsmash/passes/mixed_precision/problem.h"

#include <algorithm>

#include "torchsmash/base/fail.h"

namespace torchsmash {
namespace {

struct Largest {
  double bytes = 0;
  size_t tensor = 0;  ///< The largest that is part of it.
};

/// The largest tensor, and the largest sum of those that are alive together.
std::pair<Largest, Largest> activation_memory(const Problem& problem, const Choice& choice) {
  std::vector<double> bytes;
  Largest single;
  for (const Activation& tensor : problem.activations.tensors) {
    int bits = tensor.readers.empty() ? tensor.bits : 0;
    for (const size_t layer : tensor.readers)
      bits = std::max(bits, bits_for(tensor, problem.layers[layer][choice[layer]]));
    if (bytes.emplace_back(tensor.elements * bits / 8) > single.bytes)
      single = {bytes.back(), bytes.size() - 1};
  }
  Largest peak;
  for (const std::vector<size_t>& cut : problem.activations.cuts) {
    double sum = 0;
    for (const size_t tensor : cut) sum += bytes[tensor];
    if (sum > peak.bytes)
      peak = {sum, std::ranges::max(cut, {}, [&](size_t tensor) { return bytes[tensor]; })};
  }
  return {single, peak};
}

}  // namespace

double Problem::sum(const Choice& choice, double Cost::* part) const {
  double total = rest.*part;
  for (size_t i = 0; i < layers.size(); ++i) total += layers[i][choice[i]].*part;
  return total;
}

Choice Problem::least(const std::function<double(const Cost&)>& part) const {
  Choice choice;
  for (const std::vector<Cost>& options : layers)
    choice.push_back(std::ranges::min_element(options, {}, part) - options.begin());
  return choice;
}

Utilization Problem::utilization(const Choice& choice) const {
  const auto [single, peak] = activation_memory(*this, choice);
  const double weights = sum(choice, &Cost::bytes);
  return {weights, single.bytes, peak.bytes, weights + peak.bytes, sum(choice, &Cost::bops)};
}

bool Problem::fits(const Choice& choice, const Limits& limits) const {
  if (sum(choice, &Cost::bytes) > limits.weights ||
      sum(choice, &Cost::milliseconds) > limits.milliseconds)
    return false;
  const Utilization used = utilization(choice);
  return used.largest_activation <= limits.largest_activation &&
         used.peak_activations <= limits.peak_activations && used.total <= limits.total &&
         used.bops <= limits.bops;
}

std::string Problem::largest_shares(const Choice& choice, double Cost::* part) const {
  std::vector<std::pair<double, std::string>> shares;
  if (rest.*part > 0) shares.emplace_back(rest.*part, "all that is no layer");
  for (size_t i = 0; i < layers.size(); ++i)
    shares.emplace_back(
        layers[i][choice[i]].*part,
        fmt::format("'{}'{}", names[i], is_searched[i] ? "" : ", which is not searched"));
  std::ranges::stable_sort(shares, std::greater(), [](const auto& share) { return share.first; });
  shares.resize(std::min<size_t>(3, shares.size()));
  std::vector<std::string> texts;
  texts.reserve(shares.size());
  for (const auto& [value, name] : shares)
    texts.push_back(fmt::format("{} ({:.0f}%)", name, 100 * value / sum(choice, part)));
  return fmt::to_string(fmt::join(texts, ", "));
}

void Problem::check_reachable(const Limits& limits) const {
  const auto check = [](const char* budget, double limit, double lowest, const char* unit,
                        const std::string& cause) {
    if (lowest > limit)
      fail_budget("{} of {:.12g} {} cannot be met: the least is {:.12g} {}, held up by {}", budget,
                  limit, unit, lowest, unit, cause);
  };
  const auto check_sum = [&](const char* budget, double limit, double Cost::* part,
                             const char* unit) {
    const double lowest = sum(least(part), part);
    if (lowest > limit)
      check(budget, limit, std::ceil(1000 * lowest) / 1000, unit,
            largest_shares(least(part), part));
  };
  check_sum("max_weights", limits.weights, &Cost::bytes, "bytes");
  check_sum("max_bops", limits.bops, &Cost::bops, "BOPS");
  check_sum("max_latency", limits.milliseconds, &Cost::milliseconds, "ms");
  if (activations.tensors.empty()) return;
  const Choice coarsest =
      least([](const Cost& cost) { return cost.input_bits == 0 ? INT32_MAX : cost.input_bits; });
  const auto [single, peak] = activation_memory(*this, coarsest);
  const auto name_of = [&](const Largest& largest) {
    const Activation& tensor = activations.tensors[largest.tensor];
    return tensor.name +
           (tensor.readers.empty() ? ", which stays float as not only layers read it" : "");
  };
  check("max_activation", limits.largest_activation, single.bytes, "bytes", name_of(single));
  check("max_peak", limits.peak_activations, peak.bytes, "bytes", name_of(peak));
}

}  // namespace torchsmash
