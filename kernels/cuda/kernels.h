// The CUDA kernels, as their callers see them. All pointers are to the device's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "kernels/cuda/schedule.h"

namespace torchsmash::kernels::cuda {

struct Floats {
  void* data = nullptr;
  Type type = Type::kF32;
};

/// The parts of a `CompressedWeight`, laid out as there. Those that it lacks are null.
struct StoredWeight {
  int rows = 0;
  int columns = 0;
  int bits = 0;
  int group_size = 0;
  Floats values;  ///< Its type is void for codes.
  Floats scales;
  Floats offsets;
  const uint8_t* zero_points = nullptr;
  const float* codebook = nullptr;
  const uint8_t* bitmask = nullptr;
  const int64_t* row_starts = nullptr;  ///< With a bitmask: each row's first byte in `values`.
  const uint8_t* positions = nullptr;
  int kept = 0;
  int run = 0;
  bool is_trellis = false;  ///< Its two tables are then in `codebook`.
};

struct TiledWeight {
  TileLayout layout;
  std::byte* data = nullptr;  ///< Aligned to 16 bytes.
};

/// The current device, and where to launch on it.
struct Target {
  void* stream = nullptr;
  int device = 0;
  int processors = 0;
  int shared_bytes = 0;    ///< The most that a block may have.
  bool is_hopper = false;  ///< Compute capability 9.0, with `wgmma` and early starts.
};

/// Rows to decode into `out` [count, columns]: those of `indices`, or else from `first` on.
struct Lookup {
  const int64_t* indices = nullptr;
  int first = 0;
  int count = 0;
  Floats out;
};

/// `y = x W[begin:end]^T + bias`
struct Product {
  TiledWeight weight;
  int begin = 0;
  int end = 0;
  Floats x;        ///< f16 or bf16 [inputs, padded_width(columns)], aligned to 16 bytes.
  int inputs = 0;  ///< 1 to 65,535.
  Floats bias;     ///< Null, or [end - begin].
  Floats y;        ///< [inputs, end - begin]
  Schedule schedule = {};
  float* partials = nullptr;  ///< With several splits: scratch [splits, inputs, end - begin].
};

/// The padding must be zeros.
constexpr int padded_width(int columns) { return ceil_div(columns, 8) * 8; }

inline constexpr int kMaxRotation = 8192;

/// Null, or values that repeat as often as it takes.
struct Factors {
  const float* data = nullptr;
  int period = 0;
};

/// The steps that a `CompressedWeight` applies to a layer's inputs, in this order.
struct Transform {
  Floats x;
  Floats out;
  int64_t count = 0;
  Factors thresholds = {};
  Factors scales = {};
  int rotation = 0;  ///< Zero, or a power of two up to `kMaxRotation` that divides `count`.

  /// If `step` is positive, results are rounded to `low` to `high` times it.
  float step = 0;
  float low = 0;
  float high = 0;
};

/// Keeps the two largest magnitudes of every four in a row. Of equal ones the later wins.
struct Selection {
  Floats weight;
  int rows = 0;
  int columns = 0;
  uint8_t* kept = nullptr;  ///< If not null: [rows, columns], of 0 and 1.

  /// Both or neither: as in a `StoredWeight`, in the type of `weight`.
  void* values = nullptr;
  uint8_t* positions = nullptr;
};

/// None allocates or waits, so a CUDA graph can capture them. A launch that fails throws
/// `std::runtime_error`.
struct Kernels {
  void (*tile)(const Target&, const StoredWeight& from, const TiledWeight& to);
  void (*decode_stored)(const Target&, const StoredWeight&, const Lookup&);
  void (*decode_tiled)(const Target&, const TiledWeight&, const Lookup&);
  void (*multiply)(const Target&, const Product&);
  void (*transform)(const Target&, const Transform&);
  void (*select_2of4)(const Target&, const Selection&);
};

/// From nvcc.
const Kernels& gpu_kernels();

/// The same source, on the emulator.
const Kernels& model_kernels();

/// Nothing if no fused kernel takes the weight. It reads none of its memory.
std::optional<TileLayout> tile_layout_for(const StoredWeight& weight);

/// With more, it is faster to dequantize for cuBLAS.
int most_fused_inputs(const Target& target);

/// The one that should take the least time.
Schedule best_schedule(const Target& target, const Product& product);

}  // namespace torchsmash::kernels::cuda
