#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "torchsmash/distributed/collectives.h"
#include "torchsmash/weights/format/input_transform.h"
#include "torchsmash/weights/packed/patches.h"

namespace torchsmash {

/// The input of one call to a layer.
struct LayerCall {
  at::Tensor input;      ///< The output of the compressed layers before it.
  at::Tensor reference;  ///< The corresponding input in the float model; may be undefined.
  std::optional<ConvolutionGeometry> geometry;
  /// True for each [sample, position] that is not padding; may be undefined.
  at::Tensor is_real = {};
  /// How much each patch counts, if not all count one. A matmul's are shaped like its input with a
  /// last axis of one, and a convolution's are [samples, output positions].
  at::Tensor weights = {};
};

/// A layer's inputs on the calibration data, and their statistics, each computed once.
///
/// A patch is one row of the im2col matrix, so it has a value for each column of the weight's
/// matrix. The first axis of a statistic is for the groups of a convolution, each of which has its
/// own rows of the weight. Other layers have one group. Statistics are summed on the inputs' device
/// and returned on the CPU. They cover the calls of all processes, which must ask for them in the
/// same order.
class LayerInputs {
 public:
  /// Per-column statistics, each a float32 tensor [groups, columns].
  struct Moments {
    at::Tensor mean;
    at::Tensor mean_square;
    at::Tensor peak;            ///< The largest magnitude.
    at::Tensor reference_mean;  ///< The mean in the float model, or else before any transform.
  };

  /// `kernel` is a convolution's size. Samples with NaN or infinity are left out.
  LayerInputs(const std::vector<LayerCall>& calls, std::vector<int64_t> kernel,
              Collectives collectives);

  /// Returns these inputs after `transform`, which replaces any earlier transform.
  LayerInputs through(const InputTransform& transform) const;

  bool empty() const { return patches_ == 0; }
  int64_t patches() const { return patches_; }
  bool has_dropped_samples() const { return has_dropped_samples_; }
  bool has_references() const { return has_references_; }

  /// Returns `LayerImportance::rows`, which is undefined unless the calibration is loss-aware.
  const at::Tensor& row_importance() const { return row_importance_; }
  void set_row_importance(at::Tensor importance) { row_importance_ = std::move(importance); }

  /// Whether an earlier layer had these inputs, so that their statistics may cost nothing.
  bool is_reused() const { return is_reused_; }
  void mark_reused() { is_reused_ = true; }

  const Collectives& collectives() const { return collectives_; }
  /// Visits this process's inputs, as float32 [count, input channels].
  void for_each_vector(const std::function<void(const at::Tensor&)>& visit) const;

  const Moments& moments() const;

  /// The weighted mean of `x^T x` over the patches, as float32 [groups, columns, columns].
  const at::Tensor& hessian() const;

  /// The weighted mean of `(reference - x)^T x` over the patches, shaped like `hessian`.
  const at::Tensor& drift() const;

  /// Returns `rows.bmm(drift())`. That takes less work without `drift` for fewer than half as many
  /// rows as columns.
  at::Tensor drift_of(const at::Tensor& rows) const;

  /// Returns each row's sum of squared errors, where `matrix` times these inputs stands in for
  /// `exact` times the references.
  at::Tensor squared_errors(const at::Tensor& matrix, const at::Tensor& exact) const;

 private:
  struct Patches {
    at::Tensor x;  ///< [groups, count, columns].
    at::Tensor reference;
    at::Tensor weights;  ///< [count, 1]; may be undefined.

    at::Tensor weighted() const { return weights.defined() ? x.mul(weights) : x; }
  };
  using Visit = std::function<void(const Patches&)>;

  void for_each_patch(bool with_reference, const Visit& visit) const;
  at::Tensor transformed(const at::Tensor& input) const;
  at::Device device() const { return calls_.empty() ? at::kCPU : calls_[0].input.device(); }
  at::Tensor zero_matrices() const;

  struct Statistics {
    Moments moments;
    at::Tensor hessian;
    at::Tensor drift;
  };

  std::vector<LayerCall> calls_;  ///< With channels last.
  std::vector<int64_t> kernel_;
  Collectives collectives_;
  int64_t patches_ = 0;
  int64_t groups_ = 0;
  int64_t columns_ = 0;
  InputTransform transform_;
  bool has_dropped_samples_ = false;
  bool has_references_ = false;
  bool is_reused_ = false;
  at::Tensor row_importance_;
  std::shared_ptr<Statistics> cache_ = std::make_shared<Statistics>();  ///< Copies share it.
};

/// Computes `sum += factor * a b` as a batched GEMM. `sum` may be a slice.
void add_products(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b,
                  double factor = 1);

}  // namespace torchsmash
