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

/// Rows of one weight on their way through its algorithms. All values are finite. Algorithms that
/// use calibration data get all rows at once.
struct WeightWork {
  /// The rows as a matrix, in the weight's own type, with nothing pruned.
  at::Tensor original;
  int64_t channels = 0;       ///< The number of input channels, which divides the length of a row.
  bool is_looked_up = false;  ///< It is used as an embedding, and perhaps also in a matmul.
  bool will_be_pruned = false;
  bool corrects_drift = false;

  /// The calibration inputs. They are absent for an embedding and if no algorithm asked for them,
  /// and empty if the data gave no usable input.
  std::optional<LayerInputs> inputs;

  /// The settings of the weight's quantizer, if that writes integer codes.
  std::optional<Quantization> quantization;

  /// This layer's values in the file that the running algorithm reads; undefined if it has none.
  at::Tensor collected;

  /// If set, the static range must be this one, which another reader of the inputs has.
  std::optional<InputRange> shared_range;

  // The algorithms write their results to the fields below.
  InputTransform transform;
  at::Tensor kept;        ///< The pruning mask, true where kept; undefined while nothing is pruned.
  at::Tensor repaired;    ///< Replaces `original` once error feedback has updated the kept values.
  at::Tensor importance;  ///< Weighs each column's error, if a stage before the quantizer sets it.
  /// The result, with the shape of the matrix and no transform.
  std::optional<CompressedWeight> weight;
  at::Tensor output_bias;

  /// Says how the result differs from what was asked for, or why the quantizer gave no weight.
  std::string remark;
  std::string advice;  ///< Like a remark, but `strict` accepts it.

  /// Returns the matrix to quantize: it is pruned, and adapted to inputs that went through
  /// `transform`.
  at::Tensor matrix() const;

  /// Returns that matrix as `weight` will store it. `weight` must be set.
  at::Tensor stored() const;

  /// Returns the inputs, or null if there are none. If they are empty, it also adds a remark that
  /// ends with `consequence`.
  const LayerInputs* usable_inputs(std::string_view consequence);

  /// Is like `usable_inputs`, but also rejects inputs that are few or all alike. It is for
  /// algorithms that have no damping to make up for those.
  const LayerInputs* varied_inputs(std::string_view consequence);

  /// Prunes the elements where `flags` is false, in addition to those that are pruned already.
  void keep_only(const at::Tensor& flags);

  /// Multiplies the inputs by one factor for each channel, clamped and rounded to fit f16.
  void scale_inputs(const at::Tensor& factors);
};

/// Round-to-nearest quantization of a finite matrix, for `WeightWork::weight`.
CompressedWeight quantize_rtn(const at::Tensor& matrix, const QuantScheme& format);

/// Expands a statistic from [groups, columns] to [rows, columns].
at::Tensor for_each_row(const at::Tensor& by_group, int64_t rows);

}  // namespace torchsmash
