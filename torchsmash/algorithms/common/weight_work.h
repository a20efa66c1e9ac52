#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

#include "torchsmash/calibration/layer_inputs.h"
#include "torchsmash/weights/format/quantize.h"

namespace torchsmash {

/// How a quantizer is to store a weight.
struct Quantization {
  QuantScheme format;
  Activations activations = Activations::kInt8;
  int head_bits = 8;  ///< For a language model's output layer.

  bool operator==(const Quantization&) const = default;
};

/// Finite rows of one weight, on their way through its algorithms. Those that use data get all
/// rows.
struct WeightWork {
  /// The rows as a matrix, in the weight's own type, with nothing pruned.
  at::Tensor original;
  int64_t channels = 0;       ///< A row has whole sets of so many input channels.
  bool is_looked_up = false;  ///< It serves as a table, and maybe as a layer too.
  bool will_be_pruned = false;
  bool corrects_drift = false;

  /// Absent for a table, and where no algorithm asked for it. Empty if the data fell short.
  std::optional<LayerInputs> inputs;

  /// That of its quantizer, if that writes codes.
  std::optional<Quantization> quantization;

  /// This layer's values in the file that the running algorithm reads; undefined if it has none.
  at::Tensor collected;

  // What the algorithms decide.
  InputTransform transform;
  at::Tensor kept;        ///< A flag for each element; undefined while nothing is pruned.
  at::Tensor repaired;    ///< Replaces `original`, once error feedback has changed what is kept.
  at::Tensor importance;  ///< Of each column's error, if a step before the quantizer knows it.
  std::optional<CompressedWeight> weight;  ///< With the shape of the matrix, and no transform.
  at::Tensor output_bias;

  /// What differs from what was asked for, or why the quantizer gave no weight.
  std::string remark;
  std::string advice;  ///< Like a remark, but `strict` accepts it.

  /// What a quantizer rounds: the pruned matrix, for inputs that went through `transform`.
  at::Tensor matrix() const;

  /// The same as `weight`, which must be set, will hold it.
  at::Tensor stored() const;

  /// The inputs, if there are any. Otherwise null, and a remark ends with `consequence`.
  const LayerInputs* usable_inputs(std::string_view consequence);

  /// The same, for algorithms that have no damping to make up for inputs that are few or all alike.
  const LayerInputs* varied_inputs(std::string_view consequence);

  /// Prunes what `flags` leaves out, on top of anything that is pruned already.
  void keep_only(const at::Tensor& flags);

  /// Multiplies the inputs by `factors`, one for each channel, as far as f16 holds them.
  void scale_inputs(const at::Tensor& factors);
};

/// Round-to-nearest quantization of a finite matrix, for `WeightWork::weight`.
CompressedWeight quantize_rtn(const at::Tensor& matrix, const QuantScheme& format);

/// A statistic [groups, columns] with a row for each of the matrix's `rows`.
at::Tensor for_each_row(const at::Tensor& by_group, int64_t rows);

}  // namespace torchsmash
