// The GEMM for inputs that are quantized statically or per token. With one scale for an input and
// one for each row of the weight, a sum stays an integer over all the columns.
#if defined(TORCHSMASH_GEMM_STATIC_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TORCHSMASH_GEMM_STATIC_INL_H
#undef TORCHSMASH_GEMM_STATIC_INL_H
#else
#define TORCHSMASH_GEMM_STATIC_INL_H
#endif

#include "kernels/cpu/static_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace torchsmash::kernels::HWY_NAMESPACE {

/// The products of a `StaticTile` with the inputs.
class StaticProduct {
 public:
  /// Spreads the fetching of later rows over the arithmetic: `step` bytes for each quad.
  struct Fetch {
    const std::byte* next;
    int64_t step;
    std::array<const float*, 2> floats = {};  ///< What the epilogue will touch, or null.
    int64_t stride = 0;
  };

  explicit StaticProduct(const StaticTile& tile) : tile_(tile), head_(&tile.head()) {}

  /// Returns how many inputs are multiplied together.
  static constexpr int team_size(bool has_runs) {
    return has_runs || kAddsVnni || (kStripVectors == 4 && !kSumsPairs) ? 6 : 4;
  }

  /// Computes the tile's outputs for at most `kStaticBatch` inputs, from `input` on. `steps` is
  /// that of `StaticInputs`.
  void multiply(const uint8_t* const* x, const float* steps, int64_t input, int64_t count,
                const Output& out, Fetch& fetch) const {
    HWY_ALIGN float sums[kStaticBatch * kStaticTileRows];
    Output part = out.narrowed(head_->rows, input);
    fetch.floats = {part.y, part.epilogue.residual};
    fetch.stride = part.stride;
    for (int64_t v = 0; v < head_->vectors; v += kStripVectors) {
      with_count<kStripVectors>(head_->vectors - v, [&]<int Vectors>() HWY_ATTR {
        if constexpr (kSumsPairs) {
          if (tile_.has_runs()) return multiply_strip<Vectors, true>(x, count, v, sums, fetch);
        }
        multiply_strip<Vectors, false>(x, count, v, sums, fetch);
      });
    }
    for (int64_t i = 0; steps != nullptr && i < count; ++i) {
      const Floats step = all(steps[input + i]);
      float* const own = sums + i * kStaticTileRows;
      for (int64_t row = 0, end = head_->vectors * kLanes; row < end; row += kLanes)
        hn::Store(hn::Mul(hn::Load(kF32, own + row), step), kF32, own + row);
    }
    const int64_t skipped = head_->rows.begin - head_->first;
    part.epilogue.scales = head_->scales + skipped;
    finish_sums({sums + skipped, kStaticTileRows}, count, part);
  }

 private:
  static constexpr int kStripVectors = StaticTile::kStripVectors;
  static constexpr int64_t kQuadBytes = StaticTile::kQuadBytes;

  HWY_INLINE static Ints add_products(SignedBytes x, SignedBytes levels, Ints sum) {
    if constexpr (kSumsPairs) {
      sum = hn::Add(sum, widened(pair_products(hn::BitCast(kU8, x), levels)));
    } else if constexpr (kInputBias != 0) {
      sum = hn::SumOfMulQuadAccumulate(kI32, hn::Xor(x, hn::Set(kI8, -128)), levels, sum);
    } else {
      sum = add_quads(hn::BitCast(kU8, x), levels, sum);
    }
    pin(sum);
    return sum;
  }

  HWY_INLINE static Shorts add_products(SignedBytes x, SignedBytes levels, Shorts sum) {
    sum = hn::Add(sum, pair_products(hn::BitCast(kU8, x), levels));
    pin(sum);
    return sum;
  }

  template <int Vectors, int Inputs, typename Sum>
  HWY_INLINE static void add_quad(const int8_t* cells, const int8_t* const (&inputs)[Inputs],
                                  int64_t place, Sum (&sums)[Inputs][Vectors]) {
    SignedBytes levels[Vectors];
    each<Vectors>([&](int v) HWY_ATTR { levels[v] = hn::Load(kI8, cells + 4 * kLanes * v); });
    each<Inputs>([&](int i) HWY_ATTR {
      const SignedBytes codes = broadcast_quad(inputs[i] + place);
      each<Vectors>([&](int v) HWY_ATTR {
        sums[i][v] = add_products(codes, levels[v], sums[i][v]);
        fence(sums[i][v]);
      });
    });
  }

  template <int Vectors, int Inputs>
  HWY_INLINE void multiply_team(const uint8_t* const* x, int64_t vector, float* to,
                                Fetch& fetch) const {
    Ints sums[Inputs][Vectors];
    const int8_t* inputs[Inputs];
    each<Inputs>([&](int i) HWY_ATTR {
      inputs[i] = reinterpret_cast<const int8_t*>(x[i]);
      each<Vectors>([&](int v) HWY_ATTR {
        sums[i][v] = hn::Load(kI32, head_->starts + (vector + v) * kLanes);
      });
    });
    const int8_t* cells = tile_.cell(vector, 0);
    const std::byte* next = fetch.next;
    const int64_t step = fetch.step;
    const int64_t* place = tile_.places();
    const int64_t* const end = place + head_->quads;
    HWY_UNROLL(1) do {
      prefetch_far(next);
      add_quad(cells, inputs, *place, sums);
      next += step;
      cells += kQuadBytes;
    }
    while (++place != end);
    fetch.next = next;
    HWY_UNROLL(8) for (int i = 0; i < Inputs; ++i) {
      HWY_UNROLL(4) for (int v = 0; v < Vectors; ++v) {
        hn::Store(hn::ConvertTo(kF32, sums[i][v]), kF32,
                  to + i * kStaticTileRows + (vector + v) * kLanes);
      }
    }
  }

  /// The 16-bit sums take all the registers, so the int32 totals wait in the place of the results.
  template <int Vectors, int Inputs>
  HWY_INLINE void multiply_runs(const uint8_t* const* x, int64_t vector, float* to,
                                Fetch& fetch) const {
    const auto for_each = [](const auto& visit) HWY_ATTR {
      each<Inputs>([&](int i) HWY_ATTR { each<Vectors>([&](int v) HWY_ATTR { visit(i, v); }); });
    };
    const auto total = [to = to + vector * kLanes](int i, int v) {
      return to + i * kStaticTileRows + v * kLanes;
    };
    const int8_t* inputs[Inputs];
    each<Inputs>([&](int i) { inputs[i] = reinterpret_cast<const int8_t*>(x[i]); });
    const int8_t* cells = tile_.cell(vector, 0);
    const int32_t* const starts = head_->starts + vector * kLanes;
    const int8_t* const first_start = tile_.run_starts(vector);
    const int8_t* start = first_start;
    const uint8_t* length = tile_.run_lengths(vector);
    const std::byte* next = fetch.next;
    const int64_t step = fetch.step;
    const int64_t* place = tile_.places();
    for (const int64_t* const end = place + head_->quads;; start += kQuadBytes) {
      Shorts sums[Inputs][Vectors];
      for_each([&](int i, int v) HWY_ATTR {
        sums[i][v] = hn::BitCast(kI16, hn::Load(kI8, start + 4 * kLanes * v));
      });
      prefetch_far(next);
      prefetch_far(next + kLineBytes);
      next += *length * step;
      const int64_t* const stop = place + *length++;
      HWY_UNROLL(1) do {
        add_quad(cells, inputs, place[0], sums);
        add_quad(cells + kQuadBytes, inputs, place[1], sums);
        cells += 2 * kQuadBytes;
        place += 2;
      }
      while (place != stop);
      const auto add_to = [&](const auto& earlier) HWY_ATTR __attribute__((always_inline)) {
        const auto sum_of = [&](int i, int v)
                                HWY_ATTR { return hn::Add(widened(sums[i][v]), earlier(i, v)); };
        if (place == end) {
          for_each([&](int i, int v) HWY_ATTR {
            hn::Store(hn::ConvertTo(kF32, sum_of(i, v)), kF32, total(i, v));
          });
        } else {
          for_each([&](int i, int v)
                       HWY_ATTR { hn::Store(hn::BitCast(kF32, sum_of(i, v)), kF32, total(i, v)); });
        }
      };
      if (start == first_start) {
        add_to([&](int /*i*/, int v) HWY_ATTR { return hn::Load(kI32, starts + v * kLanes); });
      } else {
        add_to([&](int i, int v)
                   HWY_ATTR { return hn::BitCast(kI32, hn::Load(kF32, total(i, v))); });
      }
      if (place == end) break;
      asm volatile("" ::: "memory");  // Keeps the totals out of the registers.
    }
    fetch.next = next;
  }

  template <int Vectors, bool HasRuns>
  HWY_NOINLINE HWY_FLATTEN void multiply_strip(const uint8_t* const* x, int64_t count,
                                               int64_t vector, float* sums, Fetch& fetch) const {
    constexpr int kMost = team_size(HasRuns);
    int64_t ahead = vector * kLanes;
    const auto multiply = [&]<int Inputs>() HWY_ATTR {
      for (const float* floats : fetch.floats) {
        if (floats == nullptr) continue;
        each<Inputs>([&](int i) HWY_ATTR {
          prefetch_near(reinterpret_cast<const std::byte*>(floats + ahead + i * fetch.stride),
                        sizeof(Floats) * Vectors);
        });
      }
      ahead += Inputs * fetch.stride;
      if constexpr (HasRuns) return multiply_runs<Vectors, Inputs>(x, vector, sums, fetch);
      multiply_team<Vectors, Inputs>(x, vector, sums, fetch);
    };
    for (; count >= kMost; count -= kMost, x += kMost, sums += kMost * kStaticTileRows)
      multiply.template operator()<kMost>();
    if (count > 0) with_count<kMost - 1>(count, multiply);
  }

  StaticTile tile_;
  const StaticTile::Head* head_;
};

/// Unpacks as many tiles as `scratch` holds, and takes all inputs through those, a batch at a time.
/// So a small weight writes its outputs in the order of their addresses.
inline void matmul_static(const Panels& weight, const StaticInputs& inputs, const Output& out,
                          std::span<std::byte> scratch) {
  const PanelLayout& layout = weight.layout;
  const int64_t tile_bytes = static_tile_bytes(layout);
  const int64_t capacity = static_tile_quads(layout);
  const int64_t panel_bytes = layout.panel_bytes();
  const auto tile = [&](int64_t i) HWY_ATTR {
    return StaticTile(layout, capacity, scratch.data() + i * tile_bytes);
  };
  const int64_t teams = divide_up(inputs.count, StaticProduct::team_size(tile(0).has_runs()));
  const int64_t strip_bytes = int64_t{StaticTile::kStripVectors} * kLanes * layout.bits / 2;
  for (int64_t first = out.rows.begin / kLanes * kLanes; first < out.rows.end;) {
    const int64_t tiles = std::min(std::ssize(scratch) / tile_bytes,
                                   divide_up(out.rows.end - first, kStaticTileRows));
    for (int64_t i = 0; i < tiles; ++i, first += kStaticTileRows)
      tile(i).fill(weight, inputs, first, out);
    StaticProduct::Fetch fetch = {weight.data, 0};
    if (first < out.rows.end) {
      fetch = {weight.data + first / kPanelRows * panel_bytes,
               std::min(kLineBytes, divide_up(strip_bytes, teams))};
    }
    for (int64_t input = 0; input < inputs.count; input += kStaticBatch) {
      const int64_t count = std::min(kStaticBatch, inputs.count - input);
      const uint8_t* x[kStaticBatch];
      for (int64_t i = 0; i < count; ++i) {
        x[i] = inputs.x +
               (inputs.starts == nullptr ? (input + i) * inputs.stride : inputs.starts[input + i]);
      }
      for (int64_t i = 0; i < tiles; ++i)
        StaticProduct(tile(i)).multiply(x, inputs.steps, input, count, out, fetch);
    }
  }
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
