#include "torchsmash/calibration/call_cleaning.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <cmath>

namespace torchsmash {
namespace {

template <typename Change>
LayerCall changed(const LayerCall& call, const Change& change) {
  return {.input = change(call.input),
          .reference = call.reference.defined() ? change(call.reference) : at::Tensor(),
          .geometry = call.geometry};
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

}  // namespace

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
      add_trimmed_samples(call, (kernel[0] - 1) * call.geometry->dilation[0] + 1, result);
    } else {
      result.push_back(changed(call, [](const at::Tensor& x) { return x.movedim(1, -1); }));
    }
  }
  return result;
}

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

}  // namespace torchsmash
