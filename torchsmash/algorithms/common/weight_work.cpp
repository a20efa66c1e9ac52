#include "torchsmash/algorithms/common/weight_work.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/weights/format/stored_rows.h"

namespace torchsmash {

at::Tensor WeightWork::matrix() const {
  at::Tensor values = repaired.defined() ? repaired : original;
  if (kept.defined()) values = at::where(kept, values, 0);
  if (!transform.scales.defined() && transform.rotation == 0) return values;
  return transform.unfold(values.to(at::kFloat));
}

at::Tensor WeightWork::stored() const {
  at::Tensor all = weight->dequantize();
  if (!kept.defined()) return all;
  return has_factors(*weight) ? at::where(kept, all, product_of_factors(*weight)) : all * kept;
}

const LayerInputs* WeightWork::usable_inputs(std::string_view consequence) {
  if (!inputs) return nullptr;
  if (!inputs->empty()) return &*inputs;
  append(remark, fmt::format("the data gave it no usable input, so {}", consequence));
  return nullptr;
}

const LayerInputs* WeightWork::varied_inputs(std::string_view consequence) {
  constexpr int64_t kMin = 16;
  if (usable_inputs(consequence) == nullptr) return nullptr;
  const LayerInputs::Moments& moments = inputs->moments();
  std::string cause;
  if (inputs->patches() < kMin) {
    cause = fmt::format("the data gave it fewer than {} inputs", kMin);
  } else if (!moments.mean_square.isfinite().all().item<bool>()) {
    cause = "the squares of its inputs overflow";
  } else if (moments.mean.square().ge(0.9999 * moments.mean_square).all().item<bool>()) {
    cause = "its inputs are all alike";
  } else {
    return &*inputs;
  }
  append(remark, fmt::format("{}, so {}", cause, consequence));
  return nullptr;
}

void WeightWork::keep_only(const at::Tensor& flags) {
  if (flags.scalar_type() != at::kBool || flags.sizes() != original.sizes())
    fail("the mask must be bool of shape {}", original.sizes().vec());
  kept = kept.defined() ? kept & flags : flags;
}

void WeightWork::scale_inputs(const at::Tensor& factors) {
  constexpr double kLargest = 0x1p12;
  const at::Tensor all = transform.scales.defined() ? transform.scales * factors : factors;
  transform.scales =
      all.abs().clamp(1 / kLargest, kLargest).copysign(all).to(at::kHalf).to(at::kFloat);
}

at::Tensor for_each_row(const at::Tensor& by_group, int64_t rows) {
  return by_group.unsqueeze(1).expand({-1, rows / by_group.size(0), -1}).flatten(0, 1);
}

}  // namespace torchsmash
