// Compiles the kernels once for each instruction set, and lists those that this CPU has.
#include "kernels/cpu/kernel_set.h"

#include <cmath>
#include <optional>
#include <utility>

#include "kernels/cpu/vnni.h"

// Targets that would only repeat another's code, and those whose vectors have no fixed size.
#define HWY_DISABLED_TARGETS                                                                \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_SVE | HWY_SVE2 | \
   HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/kernel_set.cpp"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

#include "kernels/cpu/activations-inl.h"
#include "kernels/cpu/attention-inl.h"
#include "kernels/cpu/attention_int16-inl.h"
#include "kernels/cpu/depthwise_int16-inl.h"
#include "kernels/cpu/gemm_static-inl.h"
#include "kernels/cpu/hadamard-inl.h"
#include "kernels/cpu/matmul_direct-inl.h"
#include "kernels/cpu/matmul_float-inl.h"
#include "kernels/cpu/matmul_int8-inl.h"
#include "kernels/cpu/pooling-inl.h"
#include "kernels/cpu/quantized_cache-inl.h"
#include "kernels/cpu/transformer-inl.h"
#include "kernels/cpu/transpose-inl.h"
#include "kernels/cpu/trellis_search-inl.h"
#include "kernels/cpu/windows-inl.h"

namespace torchsmash::kernels::HWY_NAMESPACE {

constexpr KernelSet kKernels = {
    .name = HWY_TARGET == HWY_AVX3_DL     ? "avx512-vnni"
            : HWY_TARGET == HWY_AVX3      ? "avx512"
            : HWY_TARGET == HWY_AVX2      ? "avx2"
            : HWY_TARGET == HWY_NEON_BF16 ? "neon-dot"
                                          : "portable",
    .round_activations = round_activations,
    .round_token = round_token,
    .matmul_int8 = matmul_int8,
    .matmul_static = matmul_static,
    .matmul_float = matmul_float,
    .matmul_direct = matmul_direct,
    .apply_epilogue = apply_epilogue,
    .fold_batch_norm = fold_batch_norm,
    .decode_taps = decode_taps,
    .depthwise = depthwise,
    .make_integer_filter = make_integer_filter,
    .depthwise_int16 = depthwise_int16,
    .pool_floats = pool<float>,
    .pool_codes = pool<uint8_t>,
    .max_of_codes = max_of_codes,
    .sum_rows = sum_rows,
    .hadamard = hadamard,
    .decode_rows = decode_rows,
    .search_trellis = search_trellis,
    .transpose = transpose,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .rotate_pairs = rotate_pairs,
    .silu_product = silu_product,
    .attend = attend,
    .attend_quantized = attend_quantized,
    .decode_cache_rows = decode_cache_rows,
    .float_attention = {pack_memory, attend_many},
    .int16_attention = {pack_memory_int16, attend_many_int16},
    .suits_int16 = suits_int16,
};

}  // namespace torchsmash::kernels::HWY_NAMESPACE

#if HWY_ONCE
namespace torchsmash::kernels {

/// On Ice Lake, six streams read a quarter faster than one. On Zen 4 they read at 60% of the speed
/// of two streams that prefetch further, and only into L2.
const Streaming kStreaming = []() noexcept -> Streaming {
#if HWY_ARCH_X86
  __builtin_cpu_init();
  if (__builtin_cpu_is("amd")) return {.streams = 2, .ahead_bytes = 4096, .into_l1 = false};
#endif
  return {.streams = kMaxStreams, .ahead_bytes = 1024, .into_l1 = true};
}();

void pad_activations(const PanelLayout& layout, const float* x, int64_t count, float* padded,
                     int64_t stride) {
  const int64_t columns = layout.columns;
  const int64_t piece = layout.group_size % layout.block() == 0 ? columns : layout.group_size;
  for (int64_t first = 0; first < columns; first += piece) {
    const int64_t length = std::min(piece, columns - first);
    const int64_t whole = length / kShortBlock * kShortBlock;
    const int64_t end = round_up(length, layout.block());
    for (int64_t input = 0; input < count; ++input) {
      const float* const from = x + input * columns + first;
      float* const to = padded + input * stride;
      // A short row would not make up for the call that copies a long one.
      const int64_t called = whole > 2 * kLongBlock ? whole : 0;
      if (called > 0) std::copy_n(from, called, to);
      for (int64_t i = called; i < end; i += kShortBlock) {
        static constexpr float kZeros[kShortBlock] = {};
        hwy::CopyBytes<sizeof(kZeros)>(i < whole ? from + i : kZeros, to + i);
      }
      if (whole < length) std::copy(from + whole, from + length, to + whole);
    }
    padded += end;
  }
}

bool supports_int8(const PanelLayout& layout) {
  if (layout.is_masked()) return false;
  if (layout.levels != Levels::kTable) return layout.has_codes();
  return std::ranges::all_of(layout.table, [](float level) {
    return level == std::trunc(level) && level >= -128 && level <= 127;
  });
}

std::span<const KernelSet> supported_kernel_sets() {
  struct List {
    std::array<KernelSet, 6> sets = {};
    size_t size = 0;

    void add(int64_t target, const KernelSet* set) {
      if (set == nullptr || (hwy::SupportedTargets() & target) == 0) return;
      if (const std::optional<KernelSet> faster = with_vnni(target, *set)) sets[size++] = *faster;
      if (target != HWY_STATIC_TARGET) sets[size++] = *set;
    }
  };
  static const List list = [] {
    List found;
    found.add(HWY_AVX3_DL, HWY_CHOOSE_AVX3_DL(kKernels));
    found.add(HWY_AVX3, HWY_CHOOSE_AVX3(kKernels));
    found.add(HWY_AVX2, HWY_CHOOSE_AVX2(kKernels));
    found.add(HWY_NEON_BF16, HWY_CHOOSE_NEON_BF16(kKernels));
    found.sets[found.size++] = HWY_STATIC_DISPATCH(kKernels);
    return found;
  }();
  return {list.sets.data(), list.size};
}

}  // namespace torchsmash::kernels
#endif
