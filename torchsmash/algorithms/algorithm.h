#pragma once

#include <nlohmann/json.hpp>

#include <optional>
#include <string>
#include <vector>

#include "torchsmash/weights/compressed_weight.h"

namespace torchsmash {

/// An integer, a flag or a choice, going by the type of its default.
struct Option {
  std::string name;
  nlohmann::json default_value;
  std::string help;
  std::vector<std::string> choices = {};  ///< For an integer, words that it takes too.
  int64_t least = 0;
  int64_t most = 0;

  /// Such as "2 to 8".
  std::string allowed() const;

  /// `value` in its plain form, so 4 for "4"; nothing if it is not allowed.
  std::optional<nlohmann::json> parse(const nlohmann::json& value) const;
};

/// One finite weight to compress.
struct WeightInput {
  at::Tensor values;
  std::vector<int64_t> axes;  ///< For `CompressedWeight::axes`.
  bool masked = false;        ///< Its zeros were pruned, and must stay exact.

  /// It is a language model's output layer, and no `include` asked for it.
  bool is_default_head = false;
};

struct Outcome {
  std::optional<CompressedWeight> weight;
  std::string remark;  ///< Why there is no weight, or how it differs from what was asked for.
  std::string advice;  ///< Like a remark, but `strict` accepts it.
};

struct Algorithm {
  std::string name;
  std::string summary;
  std::vector<Option> options;

  /// Adds what the given options imply, and refuses those that contradict each other. May be null.
  void (*imply)(nlohmann::json& options) = nullptr;

  /// Gets a value for every option.
  Outcome (*compress)(const WeightInput& input, const nlohmann::json& options) = nullptr;
};

Algorithm half_algorithm();
Algorithm rtn_algorithm();

}  // namespace torchsmash
