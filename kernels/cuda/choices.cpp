// What the host decides before a launch.
#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/cuda/kernels.h"

namespace torchsmash::kernels::cuda {

namespace {

/// An estimate. A step takes as long as its instructions, its tensor cores or its copies need.
double cycles_of(const Target& target, const Product& product, const Schedule& schedule) {
  const TileShape shape = product.weight.layout.shape();
  const int steps =
      ceil_div(product.weight.layout.tiles_across(), schedule.slices() * schedule.splits);
  const double blocks = 1.0 * schedule.blocks(product.begin, product.end) *
                        ceil_div(product.inputs, schedule.inputs()) * schedule.splits;
  const double tensor =
      schedule.octets * shape.slabs * (uses_warpgroups(schedule.octets) ? 36 : 52);
  const double bytes = kWarps * shape.bytes + 2 * schedule.slices() * shape.columns *
                                                  std::min(product.inputs, schedule.inputs());
  const double step =
      std::max({700 + 0.3 * tensor, tensor, bytes / 28}) + 100 * (kMaxStages - schedule.stages);
  const double partials = 1.0 * schedule.splits * product.inputs * (product.end - product.begin);
  return std::ceil(blocks / target.processors) * (steps * step + 2000 + 200 * schedule.octets) +
         (schedule.splits > 1 ? 3000 + partials / 500 : 0);
}

}  // namespace

std::optional<TileLayout> tile_layout_for(const StoredWeight& weight) {
  if (weight.bitmask != nullptr || weight.codebook != nullptr) return std::nullopt;
  const bool is_2of4 = weight.kept == 2 && weight.run == 4;
  TileLayout layout{.rows = weight.rows, .columns = weight.columns};
  if (weight.bits > 8) {
    layout.format = Format::kSparseHalf;
    layout.value_type = weight.values.type;
    return is_2of4 && weight.bits == 16 ? std::optional(layout) : std::nullopt;
  }
  layout.format = weight.bits > 5    ? Format::kInt8
                  : weight.bits == 5 ? Format::kInt5
                  : is_2of4          ? Format::kSparseInt4
                                     : Format::kInt4;
  layout.is_per_row = weight.group_size == weight.columns;
  const int group = layout.is_per_row ? 128 : weight.group_size;
  if (weight.scales.type != Type::kF16 || (group != 32 && group != 64 && group % 128 != 0))
    return std::nullopt;
  layout.groups_in_tile = std::max(1, layout.shape().columns / group);
  if (weight.offsets.data != nullptr) {
    // Dense tiles need a code for zero, to fill the holes of a pattern.
    if (weight.run != 0 && !layout.shape().is_sparse) return std::nullopt;
    layout.zero = Zero::kOffsets;
  } else if (weight.zero_points != nullptr) {
    layout.zero = Zero::kPoints;
  } else {
    layout.fixed_zero = 1 << (weight.bits - 1);
  }
  return layout;
}

int most_fused_inputs(const Target& target) { return target.is_hopper ? 1536 : 256; }

Schedule best_schedule(const Target& target, const Product& product) {
  Schedule best;
  double least = std::numeric_limits<double>::infinity();
  for (int octets = 1; octets <= (target.is_hopper ? 16 : 4); octets *= 2) {
    for (int bands = least_bands(octets); bands <= kWarps; bands *= 2) {
      Schedule schedule = {octets, bands};
      schedule.stages =
          std::min(target.shared_bytes / schedule.stage_bytes(product.weight.layout), kMaxStages);
      if (schedule.stages < least_stages(octets)) continue;
      for (; schedule.splits <= 8; schedule.splits *= 2) {
        const double cycles = cycles_of(target, product, schedule);
        if (cycles >= least) continue;
        least = cycles;
        best = schedule;
      }
    }
    if (8 * octets >= product.inputs) break;
  }
  return best;
}

}  // namespace torchsmash::kernels::cuda
