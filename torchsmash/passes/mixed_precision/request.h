// The parsed options of `mixed_precision`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "torchsmash/passes/mixed_precision/problem.h"

namespace torchsmash {

/// The most that a metric may lose.
struct QualityGate {
  std::string metric;
  double drop = 0;
  bool is_relative = false;
};

struct Request {
  /// `options` has a value for every option.
  explicit Request(const nlohmann::json& options);

  bool has_budget() const;

  double file_bytes = INFINITY;
  Limits limits;
  std::optional<QualityGate> gate;
};

/// Splits an option such as "2/3/4" into its items. "auto" has none.
std::vector<std::string> items_of(const nlohmann::json& option);

/// Converts one item of the option `sparsity` to the JSON keys of a `LayerChoice`.
nlohmann::json sparsity_keys(const std::string& item);

}  // namespace torchsmash
