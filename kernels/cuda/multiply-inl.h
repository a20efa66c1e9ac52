// The fused product. Weights are operand A of `mma` or `wgmma`, as only that can be sparse or come
// from registers, and inputs are B.
//
// Shared memory is a ring of stages. While the warps multiply one, asynchronous copies fill the
// others.
#pragma once

#include "kernels/cuda/levels-inl.h"
#include "kernels/cuda/outputs-inl.h"

namespace torchsmash::kernels::cuda {
namespace {

/// Until at most `pending` groups of copies are under way.
template <int kMin = 0>
TORCHSMASH_DEVICE void wait_for_stage(int pending) {
  if (kMin == kMaxStages - 2 || pending == kMin) ptx::wait_for_copies<kMin>();
  if constexpr (kMin < kMaxStages - 2) wait_for_stage<kMin + 1>(pending);
}

template <Format kFormat, Type kType, bool kIsGeneral, int kOctets>
class Multiplier {
  using Lane = LaneWords<kFormat>;
  static constexpr bool kIsSparse = TileShape(kFormat).is_sparse;
  static constexpr bool kUsesWarpgroups = uses_warpgroups(kOctets);
  static constexpr int kPanelBytes = Feed<kFormat, kOctets>::kPanelBytes;

 public:
  TORCHSMASH_DEVICE explicit Multiplier(const Launch& launch)
      : launch_(launch),
        share_(launch),
        feed_(launch, share_),
        decoder_(launch.product.weight.layout, share_.lane) {}

  TORCHSMASH_DEVICE void run() {
    const Schedule& schedule = launch_.product.schedule;
    const int ahead = launch_.ahead;
    const int last_stage = share_.shared + (schedule.stages - 1) * launch_.stage_bytes;
    const auto after = [&](int stage) {
      return stage == last_stage ? share_.shared : stage + launch_.stage_bytes;
    };
    feed_.prefetch(share_.lane, schedule.stages);
    ptx::wait_for_earlier_kernels();
    int filling = share_.shared;
    TORCHSMASH_ROLLED
    for (int step = 0; step < ahead; ++step, filling += launch_.stage_bytes) {
      if (step * launch_.slices < share_.tiles) feed_.fetch(filling);
      ptx::commit_copies();  // Also an empty group, so that the wait's count stays right.
    }
    TORCHSMASH_ROLLED
    for (int left = share_.tiles, stage = share_.shared; left > 0; left -= launch_.slices) {
      wait_for_stage(ahead - 1);
      if constexpr (kUsesWarpgroups) ptx::show_writes_to_warpgroups();
      ptx::barrier();  // This step's copies have landed, and no warp reads the stage to fill.
      if (left > ahead * launch_.slices) feed_.fetch(filling);
      ptx::commit_copies();
      if (share_.slice < left) multiply_tile(stage);
      filling = after(filling);
      stage = after(stage);
    }
    ptx::let_next_kernel_start();
    if constexpr (kUsesWarpgroups) ptx::finish_warpgroup(sums_[0], sums_[1]);
    ptx::barrier();
    share_sums<kOctets>(schedule, share_, sums_);
    ptx::barrier();
    write_outputs(launch_, share_);
  }

 private:
  TORCHSMASH_DEVICE void multiply_tile(int stage) {
    const int tile = stage + feed_.tile_at();
    const int inputs = stage + share_.slice * Feed<kFormat, kOctets>::kSliceBytes;
    const Lane words(share_.lane, [&]<typename T>(T& into, int offset) {
      into = ptx::load_shared<T>(tile + offset);
    });
    TORCHSMASH_UNROLL
    for (int slab = 0; slab < Lane::kSlabs; ++slab) {
      const Operands<kFormat> a = decoder_.decode(words, tile, slab);
      const int panel = inputs + slab / 2 * kPanelBytes;
      if constexpr (kUsesWarpgroups) {
        multiply_by_warpgroup(a, panel + slab % 2 * 2 * kSlabColumns, words.places[slab]);
      } else {
        multiply_by_warp(a, panel + piece_at(share_.lane % 8, slab % 2 * 4 + share_.lane / 8),
                         words.places[slab]);
      }
    }
  }

  TORCHSMASH_DEVICE void multiply_by_warp(const Operands<kFormat>& a, int row, uint32_t places) {
    TORCHSMASH_UNROLL
    for (int octet = 0; octet < kOctets; ++octet) {
      const Words<4> b = ptx::load_matrices(row + 8 * octet * kPanelRowBytes);
      if constexpr (kIsSparse) {
        ptx::mma_sparse<kType, 0>(sums_[0][octet], a[0], b, places);
        ptx::mma_sparse<kType, 1>(sums_[1][octet], a[1], b, places);
      } else {
        ptx::mma<kType>(sums_[0][octet], a[0], b[0], b[1]);
        ptx::mma<kType>(sums_[1][octet], a[2], b[0], b[1]);
        ptx::mma<kType>(sums_[0][octet], a[1], b[2], b[3]);
        ptx::mma<kType>(sums_[1][octet], a[3], b[2], b[3]);
      }
    }
  }

  /// The slab's products run on while the next is decoded.
  TORCHSMASH_DEVICE void multiply_by_warpgroup(Operands<kFormat> a, int b, uint32_t places) {
    ptx::start_warpgroup(a);
    if constexpr (kIsSparse) {
      ptx::wgmma_sparse<kType, 0>(sums_[0], a[0], b, places);
      ptx::wgmma_sparse<kType, 1>(sums_[1], a[1], b, places);
    } else {
      ptx::wgmma<kType>(sums_[0], a[0], b);
      ptx::wgmma<kType>(sums_[1], a[2], b);
      ptx::wgmma<kType>(sums_[0], a[1], b + kSlabColumns);
      ptx::wgmma<kType>(sums_[1], a[3], b + kSlabColumns);
    }
    ptx::commit_warpgroup();
    ptx::wait_for_warpgroup<1>();
  }

  const Launch& launch_;
  Share share_;
  Feed<kFormat, kOctets> feed_;
  SlabDecoder<kFormat, kType, kIsGeneral> decoder_;
  BandSums<kOctets> sums_ = {};
};

template <Format kFormat, Type kType, bool kIsGeneral, int kOctets>
TORCHSMASH_KERNEL_FOR(uses_warpgroups(kOctets) ? 1 : 2)
void multiply([[maybe_unused]] Launch launch) {
  if constexpr (uses_warpgroups(kOctets) && !ptx::kHasWarpgroups) {
    ptx::stop("this build has no machine code for wgmma");
  } else {
    launch.product.weight.layout.format = kFormat;  // For the compiler to know.
    launch.product.schedule.octets = kOctets;
    Multiplier<kFormat, kType, kIsGeneral, kOctets>(launch).run();
  }
}

template <Format kFormat, Type kType, bool kIsGeneral, int kOctets = 1>
auto kernel_for(int octets) -> void (*)(Launch) {
  if constexpr (kOctets < 16) {
    if (octets > kOctets) return kernel_for<kFormat, kType, kIsGeneral, 2 * kOctets>(octets);
  }
  return multiply<kFormat, kType, kIsGeneral, kOctets>;
}

template <Type kType>
void launch_multiply(const Target& target, const Product& p) {
  const TileLayout& layout = p.weight.layout;
  const Schedule& schedule = p.schedule;
  const int steps = ceil_div(layout.tiles_across(), schedule.slices());
  const Launch launch = {
      .product = p,
      .slices = schedule.slices(),
      .input_sets = ceil_div(p.inputs, schedule.inputs()),
      .split_tiles = ceil_div(steps, schedule.splits) * schedule.slices(),
      .ahead = schedule.stages - least_stages(schedule.octets) + 1,
      .stage_bytes = schedule.stage_bytes(layout),
      .warp_bytes = layout.shape().bytes + layout.scale_bytes(),
      .tile_step = layout.tile_at(0, schedule.slices()),
      .scale_step = layout.scales_at(0, schedule.slices()) - layout.scales_at(0, 0),
      .input_step = 2 * schedule.slices() * layout.shape().columns,
      .input_bytes = schedule.input_bytes(layout)};
  const Grid grid = {.blocks = schedule.blocks(p.begin, p.end) * launch.input_sets,
                     .blocks_y = schedule.splits,
                     .shared_bytes = schedule.shared_bytes(layout),
                     .starts_early = true};
  with_format(layout.format, [&]<Format kFormat>() {
    const bool is_general =
        kFormat == Format::kSparseHalf ? layout.value_type != kType : layout.zero != Zero::kFixed;
    ptx::launch(target, grid,
                is_general ? kernel_for<kFormat, kType, true>(schedule.octets)
                           : kernel_for<kFormat, kType, false>(schedule.octets),
                launch);
  });
  if (schedule.splits > 1)
    ptx::launch(
        target,
        {.blocks = ceil_div(p.end - p.begin, kThreads), .blocks_y = p.inputs, .starts_early = true},
        add_splits, p);
}

}  // namespace
}  // namespace torchsmash::kernels::cuda
