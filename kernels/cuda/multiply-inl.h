// The fused product. Weights are operand A of `mma`, as only that can be sparse, and inputs are B.
//
// Shared memory is a ring of stages. While the warps multiply one, asynchronous copies fill the
// others. Sums over warps, and then over blocks, are taken in a fixed order, so results repeat.
#pragma once

#include <algorithm>

#include "kernels/cuda/levels-inl.h"

namespace torchsmash::kernels::cuda {
namespace {

TORCHSMASH_DEVICE void finish_output(const Product& p, int input, int output, float sum) {
  if (p.bias.data != nullptr) sum += load_float(p.bias, output);
  store_float(p.y, int64_t{input} * (p.end - p.begin) + output, sum);
}

template <Format kFormat, Type kType, int kOctets>
class Multiplier {
  static constexpr int kAcross = BlockShape(8 * kOctets).across;
  static constexpr int kBands = BlockShape(8 * kOctets).bands;
  static constexpr int kBits = TileShape(kFormat).bits;
  static constexpr int kSlabs = TileShape(kFormat).slabs;
  static constexpr int kColumns = TileShape(kFormat).columns;
  static constexpr int kTileBytes = TileShape(kFormat).bytes;
  static constexpr bool kHasCodes = kBits <= 8;

  // A stage holds each warp's tile and scales, and then the inputs. The rows of inputs and of sums
  // are a little longer than they need be, which spreads them over the banks.
  static constexpr int kWarpBytes = kTileBytes + (kHasCodes ? kSlabs * 2 * kScaleBytes : 0);
  static constexpr int kInputsAt = BlockShape::kWarps * kWarpBytes;
  static constexpr int kInputBytes = 2 * kAcross * kColumns + 16;
  static constexpr int kSumsWidth = kBands * kBandRows + 4;

 public:
  static constexpr int kStageBytes = kInputsAt + 8 * kOctets * kInputBytes;
  static constexpr int kSumsBytes = 4 * kAcross * 8 * kOctets * kSumsWidth;

  TORCHSMASH_DEVICE explicit Multiplier(const Product& product)
      : p_(product),
        layout_(product.weight.layout),
        lane_(ptx::thread_x() % kLanes),
        warp_(ptx::thread_x() / kLanes),
        first_band_(product.begin / kBandRows + ptx::block_x() * kBands),
        band_(first_band_ + warp_ / kAcross) {}

  TORCHSMASH_DEVICE void run(int stages) {
    const int all_steps = ceil_div(layout_.tiles_across(), kAcross);
    const int begin = all_steps * ptx::block_y() / p_.splits;
    const int end = all_steps * (ptx::block_y() + 1) / p_.splits;
    int filling = 0;
    const auto next_stage = [&](int at) {
      return at + kStageBytes == stages * kStageBytes ? 0 : at + kStageBytes;
    };
    for (int step = begin - (stages - 1); step < end; ++step) {
      if (step >= begin) {
        wait_for_stage(stages);
        ptx::barrier();  // All copies for this step have landed, and the last step's reads are
                         // done.
      }
      if (step + stages - 1 < end) fetch(step + stages - 1, filling);
      ptx::commit_copies();  // Also an empty group, so that the wait's count stays right.
      filling = next_stage(filling);
      if (step >= begin && has_tile(step)) multiply_tile(filling);
    }
    ptx::barrier();
    share_sums();
    ptx::barrier();
    write_outputs();
  }

 private:
  static TORCHSMASH_DEVICE void wait_for_stage(int stages) {
    if (stages == 4) return ptx::wait_for_copies<2>();
    if (stages == 3) return ptx::wait_for_copies<1>();
    ptx::wait_for_copies<0>();
  }

  TORCHSMASH_DEVICE int tile_of(int step) const { return step * kAcross + warp_ % kAcross; }

  TORCHSMASH_DEVICE bool has_tile(int step) const {
    return band_ * kBandRows < p_.end && tile_of(step) < layout_.tiles_across();
  }

  /// Of the slabs in a tile, as a power of two.
  TORCHSMASH_DEVICE int group_shift() const {
    return std::min(layout_.group_size / 64, kSlabs / 2);
  }

  TORCHSMASH_DEVICE void fetch(int step, int stage) const {
    if (has_tile(step)) {
      const int to = stage + warp_ * kWarpBytes + 16 * lane_;
      const std::byte* const from = p_.weight.data + 16 * lane_;
      const int64_t tile = layout_.tile_at(band_, tile_of(step));
      TORCHSMASH_UNROLL
      for (int at = 0; at < kTileBytes; at += 16 * kLanes) {
        if (at + 16 * kLanes <= kTileBytes || at + 16 * lane_ < kTileBytes)
          ptx::copy_async(to + at, from + tile + at);
      }
      if (kHasCodes && 16 * lane_ < (kSlabs >> group_shift()) * layout_.group_bytes())
        ptx::copy_async(to + kTileBytes, from + layout_.group_at(band_, tile_of(step) * kColumns /
                                                                            layout_.group_size));
    }
    constexpr int kPieces = kAcross * kColumns / 8;  // Of 16 bytes, for one input.
    const int width = padded_width(layout_.columns);
    const int piece = ptx::thread_x() % kPieces;
    const int column = step * kAcross * kColumns + 8 * piece;
    TORCHSMASH_UNROLL
    for (int i = 0; i < 8 * kOctets; i += kThreads / kPieces) {
      const int input = i + ptx::thread_x() / kPieces;
      const bool is_real = input < p_.inputs && column < width;
      ptx::copy_async(stage + kInputsAt + input * kInputBytes + 16 * piece,
                      address_of({p_.x.data, kType}, is_real ? int64_t{input} * width + column : 0),
                      is_real ? 16 : 0);
    }
  }

  TORCHSMASH_DEVICE void multiply_tile(int stage) {
    constexpr TileShape kShape(kFormat);
    const int tile = stage + warp_ * kWarpBytes;
    const int inputs = stage + kInputsAt + lane_ % 8 * kInputBytes +
                       2 * kColumns * (warp_ % kAcross) + 16 * (lane_ / 8);
    std::array<Words<4>, kShape.words / 4> words;
    TORCHSMASH_UNROLL
    for (int i = 0; i < kShape.words / 4; ++i)
      words[i] = ptx::load_shared<Words<4>>(tile + word_at(lane_, 4 * i));
    Words<kSlabs> places = {};
    if constexpr (kShape.is_sparse)
      places = ptx::load_shared<Words<kSlabs>>(tile + kShape.value_bytes + 4 * kSlabs * lane_);
    Levels<kType, kBits> levels;
    TORCHSMASH_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (kHasCodes && (slab & ((1 << group_shift()) - 1)) == 0)
        levels.load(layout_, tile + kTileBytes + (slab >> group_shift()) * layout_.group_bytes(),
                    lane_);
      std::array<Words<4>, 2 * kShape.depth> a;
      TORCHSMASH_UNROLL
      for (int i = 0; i < 8 * kShape.depth; ++i) {
        const int bit = (slab * 8 * kShape.depth + i) * kBits;  // Within the lower halves of words.
        const uint32_t cells = words[bit / 64][bit / 16 % 4] >> (bit % 16);
        a[i / 4][i % 4] =
            kHasCodes ? levels.decode(cells, 2 * (i / 4 / kShape.depth) + i % 2) : cells;
      }
      if (!kHasCodes && layout_.value_type != kType) convert(a[0], a[1]);
      TORCHSMASH_UNROLL
      for (int octet = 0; octet < kOctets; ++octet) {
        const Words<4> b =
            ptx::load_matrices(inputs + 8 * octet * kInputBytes + 2 * kSlabColumns * slab);
        if constexpr (kShape.is_sparse) {
          ptx::mma_sparse<kType, 0>(sums_[octet][0], a[0], b, places[slab]);
          ptx::mma_sparse<kType, 1>(sums_[octet][1], a[1], b, places[slab]);
        } else {
          ptx::mma<kType>(sums_[octet][0], a[0], b[0], b[1]);
          ptx::mma<kType>(sums_[octet][1], a[2], b[0], b[1]);
          ptx::mma<kType>(sums_[octet][0], a[1], b[2], b[3]);
          ptx::mma<kType>(sums_[octet][1], a[3], b[2], b[3]);
        }
      }
    }
  }

  /// From the other type of half floats.
  static TORCHSMASH_DEVICE void convert(Words<4>& upper, Words<4>& lower) {
    constexpr Type kOther = kType == Type::kF16 ? Type::kBf16 : Type::kF16;
    TORCHSMASH_UNROLL
    for (int i = 0; i < 8; ++i) {
      uint32_t& pair = i < 4 ? upper[i] : lower[i - 4];
      pair = ptx::make_pair<kType>(ptx::widen<kOther>(pair), ptx::widen<kOther>(pair >> 16U));
    }
  }

  static constexpr int sum_at(int across, int input, int row) {
    return 4 * ((across * 8 * kOctets + input) * kSumsWidth + row);
  }

  TORCHSMASH_DEVICE void share_sums() const {
    TORCHSMASH_UNROLL
    for (int i = 0; i < 8 * kOctets; ++i) {
      const int input = i / 8 * 8 + 2 * (lane_ % 4) + i % 2;
      const int row = warp_ / kAcross * kBandRows + i % 8 / 2 * 8 + lane_ / 4;
      ptx::store_shared(sum_at(warp_ % kAcross, input, row), sums_[i / 8][i / 4 % 2][i % 4]);
    }
  }

  TORCHSMASH_DEVICE void write_outputs() const {
    constexpr int kRows = kBands * kBandRows;
    const int row = ptx::thread_x() % kRows;
    const int output = first_band_ * kBandRows + row - p_.begin;
    if (output < 0 || output >= p_.end - p_.begin) return;
    for (int input = ptx::thread_x() / kRows; input < p_.inputs; input += kThreads / kRows) {
      float sum = 0;
      TORCHSMASH_UNROLL
      for (int across = 0; across < kAcross; ++across)
        sum += ptx::load_shared<float>(sum_at(across, input, row));
      if (p_.splits == 1) {
        finish_output(p_, input, output, sum);
      } else {
        ptx::store(p_.partials +
                       (int64_t{ptx::block_y()} * p_.inputs + input) * (p_.end - p_.begin) + output,
                   sum);
      }
    }
  }

  const Product& p_;
  const TileLayout& layout_;
  int lane_;
  int warp_;
  int first_band_;
  int band_;
  std::array<std::array<Sums, 2>, kOctets> sums_ = {};
};

template <Format kFormat, Type kType, int kOctets>
TORCHSMASH_KERNEL void multiply(Product product, int stages) {
  product.weight.layout.format = kFormat;  // For the compiler to know.
  Multiplier<kFormat, kType, kOctets>(product).run(stages);
}

TORCHSMASH_KERNEL void add_splits(Product p) {
  const int output = ptx::block_x() * kThreads + ptx::thread_x();
  if (output >= p.end - p.begin) return;
  float sum = 0;
  for (int64_t split = 0; split < p.splits; ++split)
    sum += ptx::load<float>(p.partials + (split * p.inputs + ptx::block_y()) * (p.end - p.begin) +
                            output);
  finish_output(p, ptx::block_y(), output, sum);
}

template <Format kFormat, Type kType, int kOctets = 1>
void launch_blocks(const Target& target, const Product& p) {
  const BlockShape block(p.inputs);
  if constexpr (8 * kOctets < kMostInputs) {
    if (block.octets > kOctets) return launch_blocks<kFormat, kType, 2 * kOctets>(target, p);
  }
  using Kernel = Multiplier<kFormat, kType, kOctets>;
  const int stages = std::clamp(target.shared_bytes / Kernel::kStageBytes, 2, 4);
  ptx::launch(target,
              {.blocks = block.blocks(p.begin, p.end),
               .blocks_y = p.splits,
               .shared_bytes = std::max(stages * Kernel::kStageBytes, Kernel::kSumsBytes)},
              multiply<kFormat, kType, kOctets>, p, stages);
}

inline void launch_multiply(const Target& target, const Product& p) {
  with_format(p.weight.layout.format, [&]<Format kFormat>() {
    if (p.x.type == Type::kF16) return launch_blocks<kFormat, Type::kF16>(target, p);
    launch_blocks<kFormat, Type::kBf16>(target, p);
  });
  if (p.splits > 1)
    ptx::launch(target, {.blocks = ceil_div(p.end - p.begin, kThreads), .blocks_y = p.inputs},
                add_splits, p);
}

}  // namespace
}  // namespace torchsmash::kernels::cuda
