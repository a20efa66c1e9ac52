#include "torchsmash/calibration/layer_inputs.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

namespace torchsmash {
namespace {

template <typename Change>
LayerCall changed(const LayerCall& call, const Change& change) {
  return {.input = change(call.input),
          .reference = call.reference.defined() ? change(call.reference) : at::Tensor(),
          .geometry = call.geometry,
          .weights = call.weights.defined() ? change(call.weights) : at::Tensor()};
}

/// Adds each sample from its first unpadded step to its last, unless that is less than one patch.
void add_trimmed_samples(const LayerCall& call, int64_t patch, std::vector<LayerCall>& calls) {
  for (int64_t sample = 0; sample < call.input.size(0); ++sample) {
    const at::Tensor steps = call.is_real[sample].nonzero();
    if (steps.numel() == 0) continue;
    const auto first = steps[0].item<int64_t>();
    const int64_t end = steps[-1].item<int64_t>() + 1;
    if (end - first < patch) continue;
    calls.push_back(changed(call, [&](const at::Tensor& x) {
      return x.narrow(0, sample, 1).slice(2, first, end).movedim(1, -1);
    }));
  }
}

/// Whether one of the rows that differ most is much closer to another row of the reference.
bool is_reordered(const at::Tensor& rows, const at::Tensor& references, const at::Tensor& gaps) {
  constexpr int64_t kSuspects = 32;
  constexpr double kMuchCloser = 0.25;
  const auto [distances, places] = gaps.topk(std::min(kSuspects, gaps.size(0)));
  const at::Tensor suspects = rows.index_select(0, places);
  // The distances come from a GEMM, whose rounding must not pass for closeness.
  const at::Tensor nearest =
      at::maximum(at::cdist(suspects, references).amin(1), 1e-3 * suspects.square().sum(1).sqrt());
  return nearest.lt(kMuchCloser * distances).any().item<bool>();
}

/// Moves channels last and removes padding. A matmul's input becomes [rows, channels], and a padded
/// 1-D convolution becomes one call for each sample.
std::vector<LayerCall> without_padding(const std::vector<LayerCall>& calls,
                                       at::IntArrayRef kernel) {
  std::vector<LayerCall> result;
  for (LayerCall call : calls) {
    if (call.input.numel() == 0) continue;
    // Data-dependent routing can give the two models inputs of different sizes.
    if (call.reference.defined() && call.reference.sizes() != call.input.sizes())
      call.reference.reset();
    if (!call.geometry) {
      result.push_back(changed(call, [&](const at::Tensor& x) {
        const at::Tensor rows = x.reshape({-1, x.size(-1)});
        return call.is_real.defined() ? rows.index({call.is_real.flatten()}) : rows;
      }));
    } else if (call.is_real.defined()) {
      call.weights.reset();  // Trimming moves the output positions.
      add_trimmed_samples(call, (kernel[0] - 1) * call.geometry->dilation[0] + 1, result);
    } else {
      result.push_back(changed(call, [](const at::Tensor& x) { return x.movedim(1, -1); }));
    }
  }
  return result;
}

/// Leaves out the samples that are not finite, and returns whether there were any.
bool drop_broken_samples(LayerCall& call) {
  const auto is_finite = [](const at::Tensor& x) {
    return !x.defined() || std::isfinite(x.sum(at::kFloat).item<float>());
  };
  if (is_finite(call.input) && is_finite(call.reference)) return false;
  const at::Tensor good = call.input.isfinite().flatten(1).all(1);
  if (call.reference.defined()) good.logical_and_(call.reference.isfinite().flatten(1).all(1));
  call = changed(call, [&](const at::Tensor& x) { return x.index({good}); });
  return call.input.size(0) < good.size(0);
}

/// After a `topk`, a sort or other routing, the same row may hold different tokens in the float and
/// the compressed model. That difference is not drift, so the input replaces such references.
void drop_unrelated_references(LayerCall& call) {
  if (!call.reference.defined() || call.input.size(0) < 2) return;
  // A convolution's rows are whole samples, such as the regions that a detector has picked.
  at::Tensor rows = call.input.flatten(1).to(at::kFloat);
  at::Tensor references = call.reference.flatten(1).to(at::kFloat);
  const at::Tensor mean = references.mean(0, /*keepdim=*/true);
  rows = rows - mean;
  references = references - mean;
  const at::Tensor gaps = at::linalg_vector_norm(rows - references, 2, 1);
  if (is_reordered(rows, references, gaps)) return call.reference.reset();
  // One token may also have taken the place of another that the reference does not hold.
  constexpr double kMinCorrelation = 0.5;
  at::Tensor is_unrelated = at::cosine_similarity(rows, references, 1).lt(kMinCorrelation);
  if (!is_unrelated.any().item<bool>()) return;
  while (is_unrelated.dim() < call.input.dim()) is_unrelated = is_unrelated.unsqueeze(-1);
  call.reference = at::where(is_unrelated, call.input, call.reference);
}

at::Tensor as_floats(const at::Tensor& input) { return input.to(at::kFloat).contiguous(); }

/// A recurrent layer gets a few rows at a time, which would make for slow GEMMs.
bool can_join(const LayerCall& first, const LayerCall& second) {
  constexpr int64_t kFewRows = 256;
  return !first.geometry && !second.geometry &&
         first.input.size(0) + second.input.size(0) <= kFewRows &&
         first.reference.defined() == second.reference.defined() &&
         first.weights.defined() == second.weights.defined();
}

/// Returns the im2col patches of one sample [positions..., channels], in chunks of lines.
std::vector<at::Tensor> lines_of(const at::Tensor& sample, at::IntArrayRef kernel,
                                 const ConvolutionGeometry& geometry) {
  constexpr int64_t kPatchElements = 4 << 20;
  const at::Tensor all = patches_of(sample.movedim(-1, 0).unsqueeze(0), kernel, geometry)[0];
  if (all.numel() == 0) return {};
  return all.split(std::max<int64_t>(1, kPatchElements * all.size(0) / all.numel()));
}

int64_t count_patches(const LayerCall& call, at::IntArrayRef kernel) {
  if (!call.geometry) return call.input.size(0);
  // One channel of one sample has as many positions as all do.
  const at::Tensor plane = call.input[0].select(-1, 0).unsqueeze(0).unsqueeze(0);
  return call.input.size(0) * patches_of(plane, kernel, *call.geometry).numel() /
         c10::multiply_integers(kernel);
}

at::Tensor by_group(const at::Tensor& lines, at::IntArrayRef kernel, int64_t groups) {
  return lines.reshape({-1, c10::multiply_integers(kernel), groups, lines.size(-1) / groups})
      .permute({2, 0, 1, 3})
      .flatten(2);
}

}  // namespace

void add_products(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b, double factor) {
  const at::NoTF32Guard full_precision;
  if (sum.size(0) == 1) {
    sum[0].addmm_(a[0], b[0], 1, factor);
  } else {
    sum.add_(at::bmm(a, b), factor);
  }
}

LayerInputs::LayerInputs(const std::vector<LayerCall>& calls, std::vector<int64_t> kernel,
                         Collectives collectives)
    : kernel_(std::move(kernel)), collectives_(std::move(collectives)) {
  for (LayerCall call : without_padding(calls, kernel_)) {
    has_dropped_samples_ = drop_broken_samples(call) || has_dropped_samples_;
    if (call.input.numel() == 0) continue;
    drop_unrelated_references(call);
    if (calls_.empty() || !can_join(calls_.back(), call)) {
      calls_.push_back(std::move(call));
      continue;
    }
    LayerCall& last = calls_.back();
    last.input = at::cat({last.input, call.input});
    if (last.reference.defined()) last.reference = at::cat({last.reference, call.reference});
    if (last.weights.defined()) last.weights = at::cat({last.weights, call.weights});
  }
  for (LayerCall& call : calls_) {
    const int64_t count = count_patches(call, kernel_);
    if (call.weights.defined() && call.weights.numel() != count) call.weights.reset();
    has_references_ = has_references_ || call.reference.defined();
    patches_ += count;
    groups_ = call.geometry ? call.geometry->groups : 1;
    columns_ = call.input.size(-1) / groups_ * c10::multiply_integers(kernel_);
  }
  // The data of this process may never have reached the layer.
  patches_ = collectives_.sum(patches_);
  groups_ = collectives_.max(groups_);
  columns_ = collectives_.max(columns_);
  has_dropped_samples_ = collectives_.any(has_dropped_samples_);
  has_references_ = collectives_.any(has_references_);
}

LayerInputs LayerInputs::through(const InputTransform& transform) const {
  LayerInputs result = *this;
  result.transform_ = transform.to(device());
  result.cache_ = std::make_shared<Statistics>();
  return result;
}

at::Tensor LayerInputs::zero_matrices() const {
  return at::zeros({groups_, columns_, columns_}, at::device(device()).dtype(at::kFloat));
}

at::Tensor LayerInputs::transformed(const at::Tensor& input) const {
  return transform_.is_identity() ? as_floats(input) : transform_.apply(as_floats(input));
}

void LayerInputs::for_each_vector(const std::function<void(const at::Tensor&)>& visit) const {
  for (const LayerCall& call : calls_) visit(transformed(call.input).flatten(0, -2).cpu());
}

void LayerInputs::for_each_patch(bool with_reference, const Visit& visit) const {
  for (const LayerCall& call : calls_) {
    const at::Tensor x = transformed(call.input);
    const at::Tensor reference =
        !with_reference ? x : as_floats(call.reference.defined() ? call.reference : call.input);
    if (!call.geometry) {
      visit({x.unsqueeze(0), reference.unsqueeze(0), call.weights});
      continue;
    }
    const auto grouped = [&](const at::Tensor& lines) {
      return by_group(lines, kernel_, call.geometry->groups);
    };
    for (int64_t sample = 0; sample < x.size(0); ++sample) {
      const std::vector<at::Tensor> lines = lines_of(x[sample], kernel_, *call.geometry);
      const auto others =
          with_reference ? lines_of(reference[sample], kernel_, *call.geometry) : lines;
      for (int64_t i = 0, first = 0; i < std::ssize(lines); ++i) {
        Patches patches{grouped(lines[i]), with_reference ? grouped(others[i]) : at::Tensor()};
        if (call.weights.defined())
          patches.weights = call.weights[sample].narrow(0, first, patches.x.size(1)).unsqueeze(1);
        first += patches.x.size(1);
        visit(patches);
      }
    }
  }
}

const LayerInputs::Moments& LayerInputs::moments() const {
  if (cache_->moments.mean.defined()) return cache_->moments;
  at::Tensor sums = at::zeros({3, groups_, columns_}, at::kDouble);
  at::Tensor peak = at::zeros({groups_, columns_}, at::kFloat);

  for_each_patch(/*with_reference=*/true, [&](const Patches& patches) {
    const auto& [x, reference, weights] = patches;
    sums =
        sums + at::stack({x.sum(1), x.square().sum(1), reference.sum(1)}).to(at::kCPU, at::kDouble);
    peak = at::maximum(peak, at::maximum(x.amax(1), -x.amin(1)).cpu());
  });
  const at::Tensor means = (collectives_.sum(sums).cpu() / patches()).to(at::kFloat);
  cache_->moments = {means[0], means[1], collectives_.max(peak).cpu(), means[2]};
  return cache_->moments;
}

const at::Tensor& LayerInputs::hessian() const {
  if (cache_->hessian.defined()) return cache_->hessian;
  at::Tensor sum = zero_matrices();

  for_each_patch(/*with_reference=*/false, [&](const Patches& patches) {
    const at::Tensor weighted = patches.weighted();
    // It is symmetric, so only the bands from the diagonal on are summed.
    constexpr int64_t kBand = 192;
    for (int64_t first = 0; first < columns_; first += kBand) {
      add_products(sum.slice(1, first, first + kBand).slice(2, first),
                   weighted.slice(2, first, first + kBand).mT(), patches.x.slice(2, first));
    }
  });

  sum = collectives_.sum(sum);
  return cache_->hessian = sum.triu_().add_(sum.triu(1).mT()).div_(patches()).cpu();
}

const at::Tensor& LayerInputs::drift() const {
  if (cache_->drift.defined()) return cache_->drift;
  at::Tensor sum = zero_matrices();

  for_each_patch(/*with_reference=*/true, [&](const Patches& patches) {
    add_products(sum, (patches.reference - patches.x).mT(), patches.weighted());
  });
  sum = collectives_.sum(sum);
  return cache_->drift = sum.div_(patches()).cpu();
}

at::Tensor LayerInputs::drift_of(const at::Tensor& rows) const {
  const at::Tensor own = rows.to(device());
  at::Tensor sum = at::zeros(own.sizes(), own.options());
  for_each_patch(/*with_reference=*/true, [&](const Patches& patches) {
    const at::Tensor changes = own.new_zeros({groups_, patches.x.size(1), own.size(1)});
    add_products(changes, patches.reference - patches.x, own.mT());
    if (patches.weights.defined()) changes.mul_(patches.weights);
    add_products(sum, changes.mT(), patches.x);
  });
  return collectives_.sum(sum).div_(patches()).cpu();
}

at::Tensor LayerInputs::squared_errors(const at::Tensor& matrix, const at::Tensor& exact) const {
  const auto factor_of = [&](const at::Tensor& rows) {
    return rows.to(device(), at::kFloat).reshape({groups_, -1, columns_}).mT();
  };
  const at::Tensor own = factor_of(matrix);
  const at::Tensor other = factor_of(exact);
  at::Tensor sum = at::zeros({matrix.size(0)}, at::kDouble);
  for_each_patch(/*with_reference=*/true, [&](const Patches& patches) {
    const at::Tensor errors = own.new_zeros({groups_, patches.x.size(1), own.size(2)});
    add_products(errors, patches.x, own);
    add_products(errors, patches.reference, other, -1);
    sum += errors.square_().sum(1).flatten().cpu();
  });
  return collectives_.sum(sum).cpu();
}

}  // namespace torchsmash
