#pragma once

#include <optional>
#include <vector>

#include "torchsmash/config/recipe.h"
#include "torchsmash/config/report.h"
#include "torchsmash/model/padding.h"
#include "torchsmash/model/replacements.h"
#include "torchsmash/model/scoped_float32.h"

namespace torchsmash {

/// The batches on which a result is checked.
struct CheckData {
  DataModule batches;  ///< Empty if there is nothing to run the model on.
  bool is_held_out = true;
};

/// Holds out a few batches of the config's data, or else uses the model's example inputs. If the
/// user named the algorithms and there is only a handful of batches, none is held out.
CheckData take_check_data(const Model& model, Recipe& recipe);

/// Remembers all outputs of the original, and measures how far a compressed model's are from them.
class OutputCheck {
 public:
  OutputCheck(const Model& original, const std::vector<Layer>& layers, CheckData data);

  /// Measures the loss of `model` with `replacements`, on the real kernels and on the first
  /// `most_batches` batches.
  QualityCheck measure(const Model& model, const Replacements& replacements,
                       int64_t most_batches = INT64_MAX) const;

  int64_t batches() const { return data_.batches.size(); }

  /// Returns the number of vectors or predictions in the first output, which determines the
  /// measurement's noise.
  int64_t positions() const;

  /// Integers either differ or do not, so a few that agree say little about the rest.
  bool has_too_few_integers() const;

 private:
  struct Original {
    std::string path;
    at::Tensor values;
    std::optional<int64_t> class_axis;
  };

  CheckData data_;
  std::optional<ScopedFloat32::When> float32_mode_;
  std::vector<Padding> paddings_;
  std::vector<std::vector<Original>> originals_;  ///< For each batch.
};

}  // namespace torchsmash
