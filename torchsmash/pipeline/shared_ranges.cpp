#include "torchsmash/pipeline/shared_ranges.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <cmath>

#include "torchsmash/base/text.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cpu_static.h"

namespace torchsmash {
namespace {

/// The scales of a grouped convolution repeat in each group.
bool may_share(const WeightSlot& slot, const InputTransform& transform) {
  return !slot.layer.usage.may_be_grouped() && StaticQuantizer::suits(transform);
}

bool have_same_job(const WeightSlot& first, const WeightSlot& second, Stage stage) {
  const Job* one = first.at(stage);
  const Job* other = second.at(stage);
  if (one == nullptr || other == nullptr) return one == other;
  return one->algorithm == other->algorithm && one->options == other->options;
}

at::Tensor squared_errors(const WeightSlot& slot, const LayerInputs& inputs,
                          const CompressedWeight& weight) {
  const InputTransform transform = InputTransform::of(weight);
  return inputs.through(transform).squared_errors(
      transform.unfold(to_matrix(weight.dequantize(), weight.axes)),
      slot.rows.read(0, slot.rows.rows()));
}

}  // namespace

Attempt SharedRanges::best(size_t image, const WeightSlot& slot, const LayerInputs& inputs,
                           Encode encode) const {
  constexpr double kMaxDecibels = 0.5;
  Attempt own = encode(nullptr);
  if (own.failed || inputs.empty() || !may_share(slot, InputTransform::of(own.weight))) return own;
  const auto [first, end] = offers_.equal_range(image);
  const auto found = std::find_if(first, end, [&](const auto& offer) {
    return have_same_job(slot, *offer.second.slot, Stage::kScale) &&
           have_same_job(slot, *offer.second.slot, Stage::kRange);
  });
  if (found == end) return own;
  const auto& [earlier, transform] = found->second;
  Attempt shared = encode(&transform);
  if (shared.failed) return own;
  // Each row counts alike, as a batch norm may follow. One with no error either way gives NaN.
  const at::Tensor ratios =
      squared_errors(slot, inputs, shared.weight) / squared_errors(slot, inputs, own.weight);
  if (10 * std::log10(ratios.nanmean().item<double>()) > kMaxDecibels) return own;
  append(shared.advice, fmt::format("input range shared with '{}'", earlier->layer.name()));
  return shared;
}

void SharedRanges::offer(size_t image, const WeightSlot& slot, const CompressedWeight& weight) {
  const InputTransform transform = InputTransform::of(weight);
  if (may_share(slot, transform)) offers_.emplace(image, Offer{&slot, transform});
}

}  // namespace torchsmash
