// How a `CompressedWeight` is described in a file: a JSON entry, and a tensor for each part.
#pragma once

#include <nlohmann/json.hpp>

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

struct Part {
  std::string_view name;
  at::Tensor CompressedWeight::* tensor;
  bool runs_along_rows = true;

  /// The name of this part's tensor in a safetensors file.
  std::string of(const std::string& weight) const { return weight + '.' + std::string(name); }
};

inline constexpr Part kParts[] = {
    {"values", &CompressedWeight::values},
    {"scales", &CompressedWeight::scales},
    {"zero_points", &CompressedWeight::zero_points},
    {"offsets", &CompressedWeight::offsets},
    {"codebook", &CompressedWeight::codebook, false},
    {"bitmask", &CompressedWeight::bitmask},
    {"positions", &CompressedWeight::positions},
    {"input_thresholds", &CompressedWeight::input_thresholds, false},
    {"input_scales", &CompressedWeight::input_scales, false},
    {"output_bias", &CompressedWeight::output_bias},
    {"low_rank_up", &CompressedWeight::low_rank_up},
    {"low_rank_down", &CompressedWeight::low_rank_down, false},
};

struct WeightEntry {
  static WeightEntry of(const CompressedWeight& weight);

  /// Parses an entry, and rejects unknown fields and values. `owner` names the weight in errors.
  static WeightEntry parse(const nlohmann::json& entry, const std::string& owner);
  nlohmann::json to_json() const;

  /// Assembles the weight from the parts that `fetch` returns, and validates it.
  CompressedWeight read(const std::function<at::Tensor(const Part&)>& fetch,
                        const std::string& owner) const;

  CompressedWeight weight;  ///< Its tensors are undefined.
  std::vector<const Part*> parts;
  bool packed = true;
};

/// Parses a list of integers, and rejects any other item.
std::vector<int64_t> integers(const nlohmann::json& list, std::string_view owner);

/// Throws for an unknown field, since ignoring it would give wrong results.
void check_keys(const nlohmann::json& object, std::initializer_list<std::string_view> known,
                std::string_view owner);

/// Throws for a version after `latest`.
void check_version(const nlohmann::json& manifest, int64_t latest, std::string_view owner);

}  // namespace torchsmash
