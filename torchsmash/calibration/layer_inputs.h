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

/// What one call gave a layer.
struct LayerCall {
  at::Tensor input;      ///< As the compressed layers before it made it.
  at::Tensor reference;  ///< The same in the float model; may be undefined.
  std::optional<ConvolutionGeometry> geometry;
  at::Tensor is_real =
      {};  ///< A flag for each [sample, position] that is no padding; or undefined.
};

/// A layer's inputs on the calibration data, and their statistics, each computed once.
///
/// A patch is what one output is made from: a value for each column of the weight's matrix.
/// Statistics have a first axis for the groups of a convolution, each of which has its own rows of
/// that matrix. Other layers have one group. They are summed on the inputs' device, and returned on
/// the CPU. They cover the calls of all processes, which must ask for them in the same order.
class LayerInputs {
 public:
  /// Float32 [groups, columns].
  struct Moments {
    at::Tensor mean;
    at::Tensor mean_square;
    at::Tensor peak;            ///< The largest magnitude.
    at::Tensor reference_mean;  ///< Of the float model, or else before any transform.
  };

  /// `kernel` is a convolution's size. Samples with NaN or infinity are left out.
  LayerInputs(const std::vector<LayerCall>& calls, std::vector<int64_t> kernel,
              Collectives collectives);

  /// The same inputs after `transform`, in place of any earlier one.
  LayerInputs through(const InputTransform& transform) const;

  bool empty() const { return patches_ == 0; }
  int64_t patches() const { return patches_; }
  bool has_dropped_samples() const { return has_dropped_samples_; }

  const Collectives& collectives() const { return collectives_; }
  /// Visits float32 [count, channels of the input], of this process alone.
  void for_each_vector(const std::function<void(const at::Tensor&)>& visit) const;

  const Moments& moments() const;

  /// The mean of `x^T x` over the patches, as float32 [groups, columns, columns].
  const at::Tensor& hessian() const;

  /// The same of `(reference - x)^T x`.
  const at::Tensor& drift() const;

 private:
  using Visit = std::function<void(const at::Tensor& patches, const at::Tensor& reference)>;

  /// Visits [groups, count, columns].
  void for_each_patch(bool with_reference, const Visit& visit) const;
  at::Tensor transformed(const at::Tensor& input) const;
  at::Device device() const { return calls_.empty() ? at::kCPU : calls_[0].input.device(); }
  at::Tensor zero_squares() const;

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
  std::shared_ptr<Statistics> known_ = std::make_shared<Statistics>();  ///< Copies share it.
};

/// `sum += factor * a b` for batches of matrices, of which `sum` may be a slice.
void add_products(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b,
                  double factor = 1);

}  // namespace torchsmash
