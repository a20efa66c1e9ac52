#include "torchsmash/passes/self_check/int8_skips.h"

#include <cmath>
#include <limits>

#include "torchsmash/model/backend.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Returns the most decibels that an output loses. That is infinite if one leaves its bound, and
/// minus infinity if none changes, as in a model without skip connections.
double worst_change(const QualityCheck& before, const QualityCheck& after) {
  double worst = -kInfinity;
  for (size_t i = 0; i < before.outputs.size(); ++i) {
    const double was = before.outputs[i].share_of_bound();
    const double is = after.outputs[i].share_of_bound();
    if (was <= 1 && is > 1) return kInfinity;
    if (is != was) worst = std::max(worst, 10 * std::log10(is / was));
  }
  return worst;
}

}  // namespace

void try_int8_skips(const Model& model, PendingModel& pending, const OutputCheck& check,
                    const Collectives& collectives) {
  constexpr double kMaxDecibels = 0.5;
  if (!model.backend().has_graph()) return;
  PendingModel trial = pending;
  for (size_t i = 0; i < trial.packed.size(); ++i) {
    std::shared_ptr<const PackedWeight>& packed = trial.packed[i];
    if (packed == nullptr || !packed->device().is_cpu() || !packed->reads_codes()) continue;
    CompressedWeight weight = packed->unpack();
    weight.input_range.serves_skips = true;
    trial.report.weights[i].format = weight.format();
    packed = std::make_shared<PackedWeight>(weight);
  }
  if (trial.packed == pending.packed) return;
  trial.report.quality = check.measure(model, trial);
  const double worst = worst_change(*pending.report.quality, *trial.report.quality);
  // All processes must decide alike, although their CPUs may round differently.
  const auto agreed = collectives.max(at::scalar_tensor(worst, at::kDouble)).item<double>();
  if (agreed != -kInfinity && agreed <= kMaxDecibels) pending = std::move(trial);
}

}  // namespace torchsmash
