// The typed options of each algorithm, for `SmashConfig::add`. What is unset takes its default.
#pragma once

#include <nlohmann/json.hpp>

#include <array>
#include <cstdint>
#include <limits>
#include <optional>

#include "torchsmash/model/target_modules.h"
#include "torchsmash/weights/compressed_weight.h"

namespace torchsmash {

/// `compile`: freezes TorchScript, folds batch norms into the layers before them, and drops
/// dropout.
struct Compile {
  static constexpr const char* kName = "compile";

  nlohmann::json to_json() const;
};

/// `half`: stores weights as 16-bit floats. The model's inputs and outputs keep their type.
struct Half {
  static constexpr const char* kName = "half";
  enum class Type { kFloat16, kBFloat16 };

  Type dtype = Type::kFloat16;
  TargetModules target_modules = {};

  nlohmann::json to_json() const;
};

/// Whether each weight loses the same share, or all are ranked together.
enum class Scope { kLayer, kGlobal };

/// `magnitude`: prunes the smallest weights. Needs no data.
struct Magnitude {
  static constexpr const char* kName = "magnitude";

  std::optional<double> sparsity = {};  ///< The share to prune, 0 to 1; by default a half.
  Scope scope = Scope::kLayer;
  std::array<int64_t, 2> block = {1, 1};  ///< Outputs and inputs that are pruned together.
  NmPattern pattern = {};                 ///< Such as {2, 4}, which settles all of the above.
  TargetModules target_modules = {};

  nlohmann::json to_json() const;
};

/// `random`: prunes by chance, as a baseline. Its options are those of `Magnitude`, and a seed.
struct Random {
  static constexpr const char* kName = "random";

  std::optional<double> sparsity = {};
  Scope scope = Scope::kLayer;
  std::array<int64_t, 2> block = {1, 1};
  NmPattern pattern = {};
  int64_t seed = 0;
  TargetModules target_modules = {};

  nlohmann::json to_json() const;
};

/// `rtn`: rounds each weight to the nearest level of its group. Needs no data.
struct Rtn {
  static constexpr const char* kName = "rtn";
  static constexpr int64_t kWholeRow = std::numeric_limits<int64_t>::max();
  enum class Codebook { kNone, kNf4, kIq4Nl };
  enum class Format { kNone, kQ4_0, kQ8_0 };

  std::optional<int> bits = {};            ///< 2 to 8; by default 4.
  std::optional<int64_t> group_size = {};  ///< Weights that share a scale; by default 32.
  bool symmetric = true;                   ///< False adds a zero point to each group.
  Codebook codebook = Codebook::kNone;     ///< Uneven levels for 4 bits.
  Format format = Format::kNone;           ///< ggml's format, which settles all of the above.
  Activations activations = Activations::kInt8;
  TargetModules target_modules = {};

  nlohmann::json to_json() const;
};

}  // namespace torchsmash
