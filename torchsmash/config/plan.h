#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <map>
#include <string>

#include "torchsmash/algorithms/common/options.h"

namespace torchsmash {

/// How one weight is stored. The config's quantizer and pruner decide its values.
struct LayerChoice {
  int bits = 8;             ///< 2 to 8, or 16 for half floats.
  int64_t group_size = 32;  ///< Or `Rtn::kWholeRow`.
  Rtn::Codebook codebook = Rtn::Codebook::kNone;
  double sparsity = 0;  ///< The fraction to prune, unless there is a pattern.
  NmPattern pattern = {};
  int activation_bits = 0;  ///< 2 to 8 for static quantization of the layer's inputs, or 0.

  bool operator==(const LayerChoice&) const = default;
};

/// The result of the search of `mixed_precision`. It can be given instead of a budget.
struct Plan {
  /// The choices by weight name. Any other weight goes through the config as if there were no plan.
  std::map<std::string, LayerChoice> layers;
  /// The `for` of the search that made it, if any. A replay keeps to that export too.
  std::string export_target = {};

  nlohmann::json to_json() const;
  void save(const std::filesystem::path& path) const;

  static Plan from_json(const nlohmann::json& json);
  static Plan from_file(const std::filesystem::path& path);

  bool operator==(const Plan&) const = default;
};

/// The resources that a model needs, in bytes and for one sample. docs/mixed-precision.md has the
/// definitions.
struct Utilization {
  double weights = 0;
  double largest_activation = 0;
  double peak_activations = 0;
  double total = 0;  ///< The weights plus the peak activations.
  double bops = 0;

  nlohmann::json to_json() const;
};

}  // namespace torchsmash
