#pragma once

#include <torch/csrc/jit/api/module.h>
#include <nlohmann/json.hpp>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/algorithms/weight_rows.h"
#include "torchsmash/progress.h"
#include "torchsmash/weights/compressed_weight.h"

namespace torchsmash {

/// An integer, a real number, a flag or a choice, going by the type of its default.
struct Option {
  std::string name;
  nlohmann::json default_value;
  std::string help;
  std::vector<std::string> choices = {};  ///< For an integer, words that it takes too.
  int64_t least = 0;
  int64_t most = 0;

  /// If set, the option is two integers from `least` to `most` around this, as in "2:4", or a
  /// choice.
  char separator = 0;

  /// Such as "2 to 8".
  std::string allowed() const;

  /// `value` in its plain form, so 4 for "4"; nothing if it is not allowed.
  std::optional<nlohmann::json> parse(const nlohmann::json& value) const;
};

/// The two integers of an option with a separator, in its plain form.
std::array<int64_t, 2> split_pair(const nlohmann::json& value);

/// Finite rows of one weight, all or some. Those of its values that are pruned are zero.
struct WeightInput {
  at::Tensor matrix;

  /// It is a language model's output layer, and no `include` asked for it.
  bool is_default_head = false;
};

inline constexpr const char* kHeadAdvice = "an output layer can lose much below 8 bits";

struct Outcome {
  std::optional<CompressedWeight> weight;  ///< With the shape of the matrix.
  std::string remark;  ///< Why there is no weight, or how it differs from what was asked for.
  std::string advice;  ///< Like a remark, but `strict` accepts it.
};

/// Chooses what stays of the weights that it was made for. It gets all their rows, once, in order.
class Pruner {
 public:
  virtual ~Pruner() = default;

  /// Rows come in multiples of this, but for a weight's last ones.
  virtual int64_t row_multiple() const = 0;

  /// `values` are the rows of `weight` from `first` on. Gives a flag for each element.
  virtual at::Tensor keep(const WeightRows& weight, int64_t first, const at::Tensor& values) = 0;
};

/// A rewrite of the graph, a pruner or a quantizer. A weight can go through one of each.
struct Algorithm {
  std::string name;
  std::string summary;
  std::vector<Option> options;

  /// Adds what the given options imply, and refuses those that contradict each other. May be null.
  void (*imply)(nlohmann::json& options) = nullptr;

  /// One of these three is set. It gets a value for every option.
  Outcome (*compress)(const WeightInput& input, const nlohmann::json& options) = nullptr;
  std::unique_ptr<Pruner> (*make_pruner)(const std::vector<const WeightRows*>& weights,
                                         const nlohmann::json& options,
                                         const ProgressCallback& progress) = nullptr;
  torch::jit::Module (*rewrite)(const torch::jit::Module& copy,
                                const nlohmann::json& options) = nullptr;
};

Algorithm compile_algorithm();
Algorithm half_algorithm();
Algorithm magnitude_algorithm();
Algorithm random_algorithm();
Algorithm rtn_algorithm();

}  // namespace torchsmash
