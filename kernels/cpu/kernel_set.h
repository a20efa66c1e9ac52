// The CPU kernels of each instruction set. None allocates or starts a thread.
#pragma once

#include <span>
#include <string_view>

#include "kernels/cpu/cache_rows.h"
#include "kernels/cpu/matmul.h"

namespace torchsmash::kernels {

/// The most padded columns of a depthwise convolution's weight.
inline constexpr int64_t kMaxTaps = 128;

/// The most padded columns that `KernelSet::decode_taps` takes.
inline constexpr int64_t kMaxDecodedColumns = 256;

/// The number of neighbouring windows that are computed together.
inline constexpr int kStrip = 8;

/// The windows of one line of outputs, over a channels-last image. Taps in the padding are skipped.
template <typename Value>
struct WindowsOf {
  /// A line of the image that the windows cover.
  struct Line {
    const Value* x = nullptr;
    const Value* weights = nullptr;  ///< [taps][channels]; null for pooling.
  };

  std::span<const Line> lines;
  int64_t width = 0;  ///< The number of pixels in a line.
  int64_t channels = 0;
  int64_t outputs = 0;
  int64_t taps = 1;  ///< This and the next three are along the line.
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  float* sums = nullptr;  ///< Scratch for `kStrip` pixels, where only codes are written.
};

using Windows = WindowsOf<float>;

/// What a window's pixels are reduced to. An average takes no dilation.
struct Pooling {
  bool takes_max = false;
  int64_t divisor = 0;  ///< Of an average; zero for the number of its pixels within the image.
  int zero_point = 0;   ///< It is subtracted from codes.
};

/// Whether windows of this geometry along a line have a depthwise kernel of their own.
constexpr bool slides(int64_t taps, int64_t stride, int64_t dilation) {
  return dilation == 1 && (taps == 7 ? stride == 1 : (taps == 3 || taps == 5) && stride <= 2);
}

/// A depthwise convolution with its epilogue, in 16-bit integers. Each array has a value for each
/// channel. With `a * b` for a product that is divided by 2^15 and rounded, an output is
/// `clamp((start + sum(input * weight)) * unit, low, high)`. No sum overflows for inputs from 0 to
/// `kHighestWideCode`.
struct IntegerFilter {
  static constexpr int64_t kMinChannels = 32;

  int16_t* weights = nullptr;  ///< [taps][channels], and after those the other arrays.
  int64_t taps = 0;
  int64_t channels = 0;

  constexpr int64_t size() const { return (taps + 4) * channels; }
  constexpr int16_t* starts() const { return weights + taps * channels; }
  constexpr int16_t* units() const { return starts() + channels; }
  constexpr int16_t* lows() const { return units() + channels; }
  constexpr int16_t* highs() const { return lows() + channels; }
};

struct BatchNorm {
  const float* mean = nullptr;
  const float* variance = nullptr;
  const float* weight = nullptr;  ///< This and the next may be null.
  const float* bias = nullptr;
  float epsilon = 0;
};

/// `y = (x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias`.
struct LayerNorm {
  std::span<const float> weight;
  const float* bias = nullptr;  ///< May be null.
  float epsilon = 0;
};

struct Residual {
  const float* values = nullptr;
  float* sum = nullptr;  ///< It gets the row with `values` added.
};

/// The keys and values that one head attends to, each as [length][size].
struct Memory {
  const float* keys = nullptr;
  const float* values = nullptr;
  int64_t length = 0;
  int64_t size = 0;
};

/// The most queries of one call of `AttentionKernels::attend`.
inline constexpr int64_t kQueriesPerPass = 48;

/// One head's keys and values in the panels that `AttentionKernels::pack` writes. `size` must be
/// even.
struct PackedMemory {
  float* data = nullptr;  ///< Aligned to 64 bytes.
  int64_t length = 0;
  int64_t size = 0;

  constexpr int64_t padded_length() const { return round_up(length, kPanelRows); }
  constexpr int64_t padded_size() const { return round_up(size, kPanelRows); }
  constexpr int64_t key_floats() const { return padded_length() * size; }
  constexpr int64_t floats() const { return key_floats() + padded_length() * padded_size(); }
  /// The extra line spreads the queries' scores over the sets of a cache.
  constexpr int64_t score_stride() const { return padded_length() + kLineLanes; }
  constexpr int64_t scratch_floats() const {
    return kQueriesPerPass * std::max(score_stride(), 2 * padded_size());
  }
};

/// The rows of a float matrix.
template <typename Float>
struct Rows {
  Float* data = nullptr;
  int64_t stride = 0;

  constexpr Float* operator[](int64_t row) const { return data + row * stride; }
};

/// Inputs within an image: column c of input i is `x[starts[i] + places[c]]`.
struct FloatPatches {
  const float* x = nullptr;
  std::span<const int64_t> starts = {};
  std::span<const int64_t> places = {};
  /// If positive, each group of so many rows, at most 128, reads `group_channels` floats further on
  /// than the one before it. An output's rows must then start at a group.
  int64_t group_rows = 0;
  int64_t group_channels = 0;
};

struct Queries {
  Rows<const float> x;
  int64_t count = 0;
  float scale = 1;              ///< Must be positive.
  Rows<const float> mask = {};  ///< If set, it is added to the scaled scores.
  /// If positive, the first query sees only so many keys, and each later query one more.
  int64_t causal_length = 0;

  constexpr int64_t keys_seen(int64_t query, int64_t keys) const {
    return causal_length > 0 ? std::min(keys, causal_length + query) : keys;
  }
};

/// Attention for many queries.
struct AttentionKernels {
  void (*pack)(Rows<const float> keys, Rows<const float> values, const PackedMemory& memory);

  /// `y = softmax(scale * queries keys^T + mask) values`, which is zero for a query whose keys are
  /// all masked. `scratch` has `memory.scratch_floats()`.
  void (*attend)(const Queries& queries, const PackedMemory& memory, float* scratch, Rows<float> y);
};

/// The kernels of one instruction set.
struct KernelSet {
  std::string_view name;

  /// Rounds one input of `layout.columns` floats into `rounded_row_bytes(layout)` bytes. With a
  /// `step` and `shift` of zero, each block gets the scale that fits its peak.
  ///
  /// Otherwise the input has multiples of `step`, and stays exact: a code is `x / step - shift`,
  /// and must fit a signed byte. Products then lack those of a row of `step * shift`.
  void (*round_activations)(const PanelLayout& layout, const float* x, float step, int shift,
                            std::byte* rounded);

  /// Rounds an input symmetrically with one step, for `matmul_static`, and returns that step. It is
  /// not finite if any activation is not.
  float (*round_token)(std::span<const float> x, uint8_t* codes);

  /// Needs `supports_int8(weight.layout)`.
  void (*matmul_int8)(const Panels& weight, const RoundedInputs& inputs, const Output& out);

  /// Needs `supports_static(weight.layout)`.
  void (*matmul_static)(const Panels& weight, const StaticInputs& inputs, const Output& out,
                        StaticTiles tiles);

  /// Multiplies `count` consecutive padded inputs, for any layout.
  void (*matmul_float)(const Panels& weight, const float* x, int64_t count, const Output& out);

  /// Multiplies by a weight from `decode_taps`, after which it reads up to `kPanelRows` floats.
  void (*matmul_direct)(Rows<const float> columns, const FloatPatches& patches, const Output& out);

  /// Adds the bias and applies the epilogue to the sums of `count` inputs, which may be `out.y`.
  void (*apply_epilogue)(Rows<const float> sums, int64_t count, const Output& out);

  /// Changes an epilogue's `scales` and `bias`, so that they also apply `norm` to its results.
  void (*fold_batch_norm)(const BatchNorm& norm, std::span<float> scales, float* bias);

  /// Writes a weight's values transposed, as [columns][rows]. It takes no weight in
  /// `Order::kByRow`.
  void (*decode_taps)(const Panels& weight, float* values);

  /// Computes one line of a depthwise convolution. `out` must have all the channels.
  void (*depthwise)(const Windows& windows, const Output& out);

  /// Fills `filter` for `weights` from `decode_taps`, and inputs that are multiples of
  /// `input_step`. `out` has byte codes, and no epilogue but scales and a clamp. It returns false
  /// if some unit would be a whole code or more.
  bool (*make_integer_filter)(const float* weights, float input_step, const Output& out,
                              const IntegerFilter& filter);

  /// Computes one line of such a filter, for windows that have `slides`.
  void (*depthwise_int16)(const WindowsOf<int16_t>& windows, const IntegerFilter& filter,
                          uint8_t* codes);

  /// Each computes one line of a pooling. `out` has all the channels, no bias, and no epilogue but
  /// scales.
  void (*pool_floats)(const Windows& windows, const Pooling& pooling, const Output& out);
  void (*pool_codes)(const WindowsOf<uint8_t>& windows, const Pooling& pooling, const Output& out);

  /// For each of `starts`, writes the channel-wise maximum of the pixels at `x + start + tap`.
  void (*max_of_codes)(const uint8_t* x, std::span<const int64_t> starts,
                       std::span<const int64_t> taps, int64_t channels, uint8_t* y);

  /// Writes `factor` times the sum of `count` consecutive vectors of `width` floats.
  void (*sum_rows)(const float* x, int64_t count, int64_t width, float factor, float* y);

  /// For `count` vectors of `size` floats, multiplies each by `scales` if those are set, and then
  /// applies the orthonormal Walsh-Hadamard transform to each `block` of it. `y` may be `x`.
  void (*hadamard)(const float* x, int64_t count, int64_t size, const float* scales, int64_t block,
                   float* y);

  /// Writes the values of the given rows one after the other, exactly as `dequantize_row` does.
  void (*decode_rows)(const Panels& weight, std::span<const int64_t> rows, float* values);

  /// Writes the codes whose levels have the least squared error from `x`, weighted by `costs`. `x`
  /// is finite, and is one column of a run. `scratch` has `trellis_scratch_floats(bits)`.
  void (*search_trellis)(const Trellis& trellis, int bits, std::span<const float> x,
                         const float* costs, float* scratch, uint8_t* codes);

  /// Copies the given rows and columns of `from`, whose rows are `from_stride` apart, transposed.
  void (*transpose)(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                    float* to, int64_t to_stride);

  /// `y = x / sqrt(mean(x^2) + epsilon) * weight`.
  void (*rms_norm)(std::span<const float> x, const float* weight, float epsilon, float* y);

  /// Normalizes one row, after it has added the residual, if there is one.
  void (*layer_norm)(const LayerNorm& norm, const float* x, Residual residual, float* y);

  /// Turns each pair of `x[i]` and `x[i + x.size() / 2]` by its angle, in place.
  void (*rotate_pairs)(std::span<float> x, const float* cosines, const float* sines);

  /// `x = silu(x) * other`, in place.
  void (*silu_product)(std::span<float> x, const float* other);

  /// `y = softmax(queries keys^T / sqrt(size)) values`, for a few consecutive queries. `scores` is
  /// scratch for `count * memory.length` floats.
  void (*attend)(const float* queries, int64_t count, const Memory& memory, float* scores,
                 float* y);

  /// The same for a quantized cache. `scratch` has `memory.scratch_floats(count)`.
  void (*attend_quantized)(const float* queries, int64_t count, const QuantizedMemory& memory,
                           float* scratch, float* y);

  /// Dequantizes `count` consecutive rows of such a cache.
  void (*decode_cache_rows)(CacheRow row, const uint8_t* rows, int64_t count, float* y);

  AttentionKernels float_attention;
  AttentionKernels int16_attention;

  /// Whether `int16_attention` is the faster one, and keeps an SQNR of at least about 40 dB for a
  /// head. It takes any number of queries, and reads only the shape of `memory`.
  bool (*suits_int16)(const Queries& queries, Rows<const float> keys, Rows<const float> values,
                      const PackedMemory& memory);
};

/// The kernel sets that this CPU can run, fastest first.
std::span<const KernelSet> supported_kernel_sets();

}  // namespace torchsmash::kernels
