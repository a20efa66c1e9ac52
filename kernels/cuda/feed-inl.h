// Brings the tiles and the inputs of a product into shared memory, with asynchronous copies.
#pragma once

#include "kernels/cuda/floats-inl.h"

namespace torchsmash::kernels::cuda {
namespace {

/// A product, with what the host has worked out for its blocks.
struct Launch {
  Product product;
  int slices = 0;
  int input_sets = 0;   ///< Blocks that share the same part of the weight.
  int split_tiles = 0;  ///< Of a band, in one split. It is a multiple of `slices`.
  int ahead = 0;        ///< Steps that are fetched before the first is multiplied.
  int stage_bytes = 0;
  int warp_bytes = 0;
  int64_t tile_step = 0;
  int64_t scale_step = 0;
  int64_t input_step = 0;
  int input_bytes = 0;
};

/// A warp's share of a product.
struct Share {
  TORCHSMASH_DEVICE explicit Share(const Launch& launch)
      : lane(ptx::thread_x() % kLanes),
        warp(ptx::warp_x()),
        shared(ptx::shared_start()),
        slice(warp * launch.slices / kWarps),
        band(warp & (launch.product.schedule.bands - 1)),
        first_band(launch.product.begin / kBandRows +
                   ptx::block_x() / launch.input_sets * launch.product.schedule.bands),
        first_input(ptx::block_x() % launch.input_sets * launch.product.schedule.inputs()),
        first_tile(ptx::block_y() * launch.split_tiles),
        tiles(std::min(launch.product.weight.layout.tiles_across() - first_tile,
                       int{launch.split_tiles})) {}

  int lane;
  int warp;
  int shared;
  int slice;
  int band;  ///< Within the block, to which the rest applies.
  int first_band;
  int first_input;
  int first_tile;
  int tiles;
};

/// The byte of a panel at which an input's piece of 16 bytes lies. This swizzle is the one that
/// `wgmma` knows, and it also spreads `ldmatrix` over the banks.
constexpr int piece_at(int input, int piece) {
  return input * kPanelRowBytes + 16 * (piece ^ (input % 8));
}

template <Format kFormat, int kOctets>
class Feed {
  static constexpr int kColumns = TileShape(kFormat).columns;
  static constexpr int kTileBytes = TileShape(kFormat).bytes;
  static constexpr int kPieces = kColumns / 8;        // Of one input in one slice.
  static constexpr int kAtOnce = kThreads / kPieces;  // Inputs that the block's threads cover.
  static constexpr int kPasses = ceil_div(8 * kOctets, kAtOnce);

 public:
  static constexpr int kPanelBytes = 8 * kOctets * kPanelRowBytes;
  static constexpr int kSliceBytes = 2 * 8 * kOctets * kColumns;

  TORCHSMASH_DEVICE Feed(const Launch& launch, const Share& share)
      : launch_(launch), tiles_left_(share.tiles - share.slice) {
    const Product& p = launch.product;
    const TileLayout& layout = p.weight.layout;
    // A warp past the last band repeats it, as `wgmma` needs all four. Its sums are dropped.
    const int band = std::min(share.first_band + share.band, (p.end - 1) / kBandRows);
    const int tile = share.first_tile + share.slice;
    tile_ = p.weight.data + layout.tile_at(band, tile) + 16 * share.lane;
    scales_ = p.weight.data + layout.scales_at(band, tile) + 16 * share.lane;
    copies_scales_ = 16 * share.lane < layout.scale_bytes();
    copies_end_ = 16 * share.lane < kTileBytes % (16 * kLanes);
    tile_at_ = launch.input_bytes + share.warp * launch.warp_bytes;
    tile_to_ = tile_at_ + 16 * share.lane;

    const int input = ptx::thread_x() / kPieces;
    const int piece = ptx::thread_x() % kPieces;
    const int column = share.first_tile * kColumns + 8 * piece;
    const int64_t width = padded_width(layout.columns);
    copies_inputs_ = input < 8 * kOctets;
    inputs_left_ = p.inputs - share.first_input - input;
    columns_left_ = inputs_left_ > 0 ? layout.columns - column : 0;
    pass_bytes_ = 2 * kAtOnce * width;
    inputs_ = static_cast<const std::byte*>(p.x.data) +
              2 * ((share.first_input + input) * width + column);
    inputs_to_ = piece / 8 * kPanelBytes + piece_at(input, piece % 8);
  }

  /// The place of this warp's tile in a stage.
  TORCHSMASH_DEVICE int tile_at() const { return tile_at_; }

  /// Asks the L2 cache for this warp's first tiles, a step for each lane.
  TORCHSMASH_DEVICE void prefetch(int lane, int steps) const {
    if (lane < steps && lane * launch_.slices < tiles_left_)
      ptx::prefetch(tile_ - 16 * lane + lane * launch_.tile_step, kTileBytes);
  }

  /// Starts the copies of the next step.
  TORCHSMASH_DEVICE void fetch(int stage) {
    if (tiles_left_ > 0) {
      TORCHSMASH_UNROLL
      for (int at = 0; at < kTileBytes; at += 16 * kLanes) {
        if (at + 16 * kLanes <= kTileBytes || copies_end_)
          ptx::copy_async(stage + tile_to_ + at, tile_ + at);
      }
      if (TileShape(kFormat).bits <= 8 && copies_scales_)
        ptx::copy_async(stage + tile_to_ + kTileBytes, scales_);
    }
    tiles_left_ -= launch_.slices;
    tile_ += launch_.tile_step;
    scales_ += launch_.scale_step;
    if (8 * kOctets < kAtOnce && !copies_inputs_) return;
    fetch_inputs<0, 1>(stage + inputs_to_);
    inputs_ += launch_.input_step;
    columns_left_ -= launch_.slices * kColumns;
  }

 private:
  /// For the slices from `kBegin` on, of which those before `kEnd` are known to exist.
  template <int kBegin, int kEnd>
  TORCHSMASH_DEVICE void fetch_inputs(int to) const {
    TORCHSMASH_UNROLL
    for (int i = kBegin * kPasses; i < kEnd * kPasses; ++i) {
      const int slice = i / kPasses;
      const int pass = i % kPasses;
      ptx::copy_async(
          to + slice * kSliceBytes + pass * kAtOnce * kPanelRowBytes,
          inputs_ + pass * pass_bytes_ + 2 * slice * kColumns,
          slice * kColumns < columns_left_ && (pass == 0 || pass * kAtOnce < inputs_left_));
    }
    if constexpr (kEnd < kWarps / least_bands(kOctets)) {
      if (kEnd < launch_.slices) fetch_inputs<kEnd, 2 * kEnd>(to);
    }
  }

  const Launch& launch_;
  int tiles_left_;
  const std::byte* tile_;
  const std::byte* scales_;
  bool copies_scales_;
  bool copies_end_;
  int tile_at_;
  int tile_to_;

  bool copies_inputs_;
  int inputs_left_;
  int columns_left_;
  int64_t pass_bytes_;
  const std::byte* inputs_;
  int inputs_to_;
};

}  // namespace
}  // namespace torchsmash::kernels::cuda
