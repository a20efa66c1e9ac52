#include "torchsmash/passes/distill/parametrization.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"
#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/codec.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/format/stored_rows.h"
#include "torchsmash/weights/format/trellis.h"

namespace torchsmash {
namespace {

using Train = Distill::Train;

/// Relative to their size, weights and low-rank factors need smaller steps than scales do.
constexpr double kWeightStepSize = 0.3;

double root_mean_square(const at::Tensor& values) {
  return values.to(at::kFloat).square().mean().sqrt().item<double>();
}

bool is_finite(const at::Tensor& values) {
  return !values.defined() || values.isfinite().all().item<bool>();
}

/// Freezing turns these buffers into parameters, but they must not be trained.
bool is_statistic(const std::string& name) {
  return name.ends_with("running_mean") || name.ends_with("running_var") ||
         name.ends_with("inv_freq");
}

/// Trains a norm, a bias or an uncompressed matrix. A matrix keeps its zeros.
class PlainParametrization final : public Parametrization {
 public:
  explicit PlainParametrization(const at::Tensor& values) : like_(values) {
    constexpr double kMinUnit = 0.02;  // A bias may start at zero.
    if (values.dim() > 1 && !values.all().item<bool>()) kept_ = values.ne(0);
    leaf_ = add_leaf(values, values.dim() > 1
                                 ? kWeightStepSize * root_mean_square(values)
                                 : std::max(kMinUnit, values.abs().median().item<double>()));
  }

  at::Tensor values() override { return leaf_.detach(); }

  void backward(const at::Tensor& gradient) override {
    leaf_.mutable_grad() = kept_.defined() ? gradient * kept_ : gradient;
  }

  bool store_in(Replacements& replacements, size_t index) const override {
    replacements.values[index] = at::empty_like(like_).copy_(leaf_);
    return is_finite(replacements.values[index]);
  }

 private:
  at::Tensor like_;
  at::Tensor kept_;
  at::Tensor leaf_;
};

/// Codes and their scales, as [rows, groups, group size] and [rows, groups, 1].
struct Grouped {
  /// What a scale multiplies. As a leaf it is continuous, and is rounded on use.
  at::Tensor levels;
  at::Tensor zeros;  ///< The code whose level is zero.
  at::Tensor codebook;
  at::Tensor scales;
  at::Tensor growth;  ///< A leaf, by which each scale has grown.
  at::Tensor offsets;
  at::Tensor shifts;  ///< A leaf, by which each offset has moved, in steps of its scale.
};

class CompressedParametrization final : public Parametrization {
 public:
  /// `original` holds the float values that `packed` was made from. `adapter_rank` is the rank of
  /// the LoRA adapters to add.
  CompressedParametrization(const PackedWeight& packed, const at::Tensor& original, Train train,
                            int64_t adapter_rank, bool is_pruned)
      : weight_(packed.unpack()), transform_(packed.transform()), device_(packed.device()) {
    if (has_values(weight_)) {
      const Elements elements(weight_);
      stored_ = elements.kept;
      has_codes(weight_) ? start_codes(elements.values.to(device_), original, train, is_pruned)
                         : start_floats(elements.values.to(device_), train);
    }
    start_factors(original, adapter_rank);
  }

  at::Tensor values() override {
    {
      const at::AutoGradMode recording(true);
      matrix_ = has_codes(weight_) ? decoded() : floats_;
      if (kept_.defined()) matrix_ = matrix_ * kept_;
      if (up_.defined())
        matrix_ = matrix_.defined() ? at::addmm(matrix_, up_, down_) : up_.mm(down_);
    }
    return from_matrix(transform_.fold(matrix_.detach().contiguous()), weight_.shape, weight_.axes)
        .contiguous();
  }

  void backward(const at::Tensor& gradient) override {
    std::exchange(matrix_, {}).backward(transform_.mix(to_matrix(gradient, weight_.axes)));
  }

  bool store_in(Replacements& replacements, size_t index) const override {
    const auto like = [](const at::Tensor& trained, const at::Tensor& part) {
      return trained.to(at::kCPU, part.scalar_type(), /*non_blocking=*/false, /*copy=*/true)
          .contiguous();
    };
    CompressedWeight weight = weight_;
    at::Tensor elements;
    if (floats_.defined() && floats_.requires_grad()) elements = like(floats_, weight.values);
    if (has_codes(weight)) {
      weight.scales = like(scales().squeeze(2), weight.scales);
      if (codes_.offsets.defined()) weight.offsets = like(offsets().squeeze(2), weight.offsets);
      if (codes_.levels.requires_grad())
        elements = pack_rows(like(ungrouped(nearest_codes()), weight.values), weight.bits);
    }
    if (up_.defined()) {
      weight.low_rank_up = up_.to(at::kCPU, at::kHalf);
      weight.low_rank_down = down_.to(at::kCPU, at::kHalf);
    }
    if (!std::ranges::all_of(std::array{elements, weight.scales, weight.offsets, weight.low_rank_up,
                                        weight.low_rank_down},
                             is_finite))
      return false;
    if (elements.defined()) {
      weight.values = elements;
      weight.bitmask.reset();
      weight.positions.reset();
      weight.pattern = {};
      weight = encode(weight, to_bitmask(stored_), encoding_of(weight_));
    }
    replacements.packed[index] = PackedWeight::on(std::make_shared<PackedWeight>(weight), device_);
    return true;
  }

 private:
  void start_floats(const at::Tensor& elements, Train train) {
    floats_ = elements.to(at::kFloat);
    if (train != Train::kAuto && train != Train::kWeights) return;
    if (!floats_.all().item<bool>()) kept_ = floats_.ne(0);
    floats_ = add_leaf(floats_, kWeightStepSize * root_mean_square(floats_));
  }

  void start_codes(const at::Tensor& elements, const at::Tensor& original, Train train,
                   bool is_pruned) {
    const auto by_group = [&](const at::Tensor& part) {
      return part.to(device_, at::kFloat).unsqueeze(2);
    };
    codes_.scales = by_group(weight_.scales);
    if (weight_.codec == kTrellisCodec) {
      if (train == Train::kWeights)
        fail("distill cannot change one code of a trellis alone; leave out train=weights");
      const at::Tensor levels = elements.to(at::kCPU, at::kFloat).contiguous();
      to_trellis_levels(weight_, levels);
      codes_.levels = grouped(levels.to(device_));
    } else if (const at::Tensor table = level_table(weight_); table.defined()) {
      codes_.codebook = table.to(device_);
      codes_.levels = grouped(codes_.codebook.take(elements.to(at::kLong)));
    } else {
      codes_.zeros =
          weight_.zero_points.defined()
              ? by_group(unpack_rows(weight_.zero_points, weight_.bits, weight_.scales.size(1)))
              : at::full_like(codes_.scales,
                              weight_.offsets.defined() ? 0 : 1 << (weight_.bits - 1));
      codes_.levels = grouped(elements.to(at::kFloat)) - codes_.zeros;
    }
    // Finer codes span the same range in more steps, and have less error to make up for.
    const double step_size = std::min(1.0, std::exp2(4 - weight_.bits));
    codes_.growth = add_leaf(at::zeros_like(codes_.scales), step_size);
    if (weight_.offsets.defined()) {
      codes_.offsets = by_group(weight_.offsets);
      codes_.shifts = add_leaf(at::zeros_like(codes_.scales), 1);
    }
    if (is_sparse(weight_) && !has_zero_level(weight_)) kept_ = stored_.to(device_);
    if (train != Train::kWeights) return;
    // An N:M pattern may store a pruned weight in the place of one that was quantized to zero.
    if ((is_pruned || is_sparse(weight_)) && has_zero_level(weight_))
      kept_ = ungrouped(codes_.levels).ne(0);
    start_levels(original);
  }

  /// A level starts a little towards the original value, so that few steps can change its code.
  void start_levels(const at::Tensor& original) {
    constexpr double kMaxLead = 0.3;
    constexpr double kLevelStepSize = 4;
    const double step = codes_.codebook.defined() ? codes_.codebook.diff().min().item<double>() : 1;
    at::Tensor exact = grouped(transform_.unfold(to_matrix(original.to(at::kFloat), weight_.axes)));
    if (codes_.offsets.defined()) exact = exact - codes_.offsets;
    at::Tensor lead = (exact / codes_.scales - codes_.levels)
                          .nan_to_num(0, 0, 0)
                          .clamp(-kMaxLead * step, kMaxLead * step);
    if (kept_.defined()) lead *= grouped(kept_);
    codes_.levels = add_leaf(codes_.levels + lead, kLevelStepSize * step);
  }

  /// A new adapter starts as zero, with random inputs.
  void start_factors(const at::Tensor& original, int64_t adapter_rank) {
    std::vector<at::Tensor> ups;
    std::vector<at::Tensor> downs;
    if (has_factors(weight_)) {
      ups.push_back(weight_.low_rank_up.to(at::kFloat));
      downs.push_back(weight_.low_rank_down.to(at::kFloat));
    }
    const int64_t rank = adapter_rank + (ups.empty() ? 0 : ups[0].size(1));
    if (rank == 0) return;
    const double size = std::sqrt(root_mean_square(original) / std::sqrt(rank));
    ups.push_back(at::zeros({weight_.rows(), adapter_rank}, at::kFloat));
    downs.push_back(size * at::randn({adapter_rank, weight_.columns()},
                                     at::detail::createCPUGenerator(0), at::kFloat));

    up_ = add_leaf(at::cat(ups, 1).to(device_), kWeightStepSize * size);
    down_ = add_leaf(at::cat(downs, 0).to(device_), kWeightStepSize * size);
  }

  at::Tensor grouped(const at::Tensor& matrix) const {
    const int64_t padding = weight_.scales.size(1) * weight_.group_size - weight_.columns();
    return at::constant_pad_nd(matrix, {0, padding}).view({weight_.rows(), -1, weight_.group_size});
  }

  at::Tensor ungrouped(const at::Tensor& groups) const {
    const at::Tensor matrix = groups.flatten(1);
    return matrix.size(1) == weight_.columns() ? matrix : matrix.narrow(1, 0, weight_.columns());
  }

  at::Tensor scales() const { return codes_.scales * (1 + codes_.growth); }
  at::Tensor offsets() const { return codes_.offsets + codes_.scales * codes_.shifts; }

  at::Tensor nearest_codes() const {
    const at::Tensor levels = codes_.levels.detach();
    const at::Tensor& codebook = codes_.codebook;
    if (codebook.defined())
      return at::bucketize(levels, (codebook.slice(0, 1) + codebook.slice(0, 0, -1)) / 2);
    return (levels + codes_.zeros).round_().clamp_(0, (1 << weight_.bits) - 1);
  }

  at::Tensor decoded() const {
    at::Tensor levels = codes_.levels;
    if (levels.requires_grad()) {  // This is the straight-through estimator.
      const at::Tensor codes = nearest_codes();
      const at::Tensor rounded =
          codes_.codebook.defined() ? codes_.codebook.take(codes) : codes.sub_(codes_.zeros);
      levels = levels + rounded.sub_(levels.detach());
    }
    return ungrouped(codes_.offsets.defined() ? at::addcmul(offsets(), levels, scales())
                                              : levels * scales());
  }

  CompressedWeight weight_;
  InputTransform transform_;
  at::Device device_;
  at::Tensor stored_;  ///< True for each element that the sparse encoding stores.
  at::Tensor kept_;    ///< Undefined where zeros stay zero by themselves.
  at::Tensor floats_;
  Grouped codes_;
  at::Tensor up_;
  at::Tensor down_;
  at::Tensor matrix_;
};

}  // namespace

at::Tensor Parametrization::add_leaf(const at::Tensor& start, double unit) {
  at::Tensor leaf = at::empty(start.sizes(), start.options().dtype(at::kFloat)).copy_(start);
  leaves_.push_back({leaf.set_requires_grad(true), unit});
  return leaf;
}

std::unique_ptr<Parametrization> parametrization_for(const Replacements& student, size_t index,
                                                     bool is_pruned, const Distill& options) {
  const Layer& layer = student.layers[index];
  const bool is_resized = student.values[index].defined();
  const at::Tensor& tensor = is_resized ? student.values[index] : layer.tensor();
  const Train train = options.train;
  if (const auto& packed = student.packed[index]) {
    const int64_t max_rank =
        packed->rows() * packed->columns() / (packed->rows() + packed->columns()) / 2;
    const bool adapts = train == Train::kAdapters && !layer.usage.may_be_grouped();
    const int64_t rank = adapts ? std::min(*options.rank, max_rank) : 0;
    auto parametrization =
        std::make_unique<CompressedParametrization>(*packed, dense(tensor), train, rank, is_pruned);
    return parametrization->leaves().empty() ? nullptr : std::move(parametrization);
  }
  if (!layer.is_parameter || !tensor.is_floating_point() || tensor.numel() == 0 ||
      tensor.layout() != at::kStrided || payload_of(tensor) != nullptr ||
      is_statistic(layer.name()) || !tensor.isfinite().all().item<bool>())
    return nullptr;
  const bool trains_matrix = layer.usage.role != Role::kOther &&
                             (train == Train::kWeights || (train == Train::kAuto && is_resized));
  return tensor.dim() == 1 || trains_matrix
             ? std::make_unique<PlainParametrization>(tensor.detach())
             : nullptr;
}

}  // namespace torchsmash
