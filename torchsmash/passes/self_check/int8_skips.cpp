#include "torchsmash/passes/self_check/int8_skips.h"

#include <cmath>

#include "torchsmash/model/backend.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

void try_int8_skips(const Model& model, PendingModel& pending, const OutputCheck& check,
                    const Collectives& collectives) {
  constexpr double kMaxDecibels = 0.5;
  if (!model.backend().has_graph()) return;
  Replacements trial = pending;
  for (std::shared_ptr<const PackedWeight>& packed : trial.packed) {
    if (packed == nullptr || !packed->device().is_cpu() || !packed->reads_codes()) continue;
    CompressedWeight weight = packed->unpack();
    weight.input_range.serves_skips = true;
    packed = std::make_shared<PackedWeight>(weight);
  }
  if (trial.packed == pending.packed) return;
  QualityCheck quality = check.measure(model, trial);
  const double before = agreed_loss(*pending.report.quality, collectives);
  const double after = agreed_loss(quality, collectives);
  // An equal loss means that the check met no such connection.
  if (after == before || 10 * std::log10(after / before) > kMaxDecibels ||
      (before <= 1 && after > 1))
    return;
  pending.packed = std::move(trial.packed);
  pending.report.quality = std::move(quality);
}

}  // namespace torchsmash
