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
    const int64_t skipped = head_->rows.begin - head_->first;
    part.epilogue.scales = head_->scales + skipped;
    const bool finishes = ClampedAffine::suits(part) && steps == nullptr &&
                          (part.y != nullptr || part.codes.are_wide()) &&
                          head_->rows.end - head_->rows.begin == head_->vectors * kLanes;
    for (int64_t v = 0; v < head_->vectors; v += kStripVectors) {
      const Strip strip = {v, x, count, sums + v * kLanes, &part, finishes};
      with_count<kStripVectors>(head_->vectors - v, [&]<int Vectors>() HWY_ATTR {
        if constexpr (kSumsPairs) {
          if (tile_.has_runs()) return multiply_strip<Vectors, true>(strip, fetch);
        }
        multiply_strip<Vectors, false>(strip, fetch);
      });
    }
    if (finishes) return;
    for (int64_t i = 0; steps != nullptr && i < count; ++i) {
      const Floats step = all(steps[input + i]);
      float* const own = sums + i * kStaticTileRows;
      for (int64_t row = 0, end = head_->vectors * kLanes; row < end; row += kLanes)
        hn::Store(hn::Mul(hn::Load(kF32, own + row), step), kF32, own + row);
    }
    finish_sums({sums + skipped, kStaticTileRows}, count, part);
  }

 private:
  static constexpr int kStripVectors = StaticTile::kStripVectors;
  static constexpr int64_t kQuadBytes = StaticTile::kQuadBytes;

  /// The products of a batch of inputs with the rows of a strip, which starts at `vector`.
  struct Strip {
    int64_t vector;
    const uint8_t* const* x;
    int64_t count;
    float* sums;  ///< Each input's are `kStaticTileRows` after the last one's.
    const Output* out;
    bool finishes;  ///< Whether it writes the outputs, in place of the sums.
  };

  /// What all teams of a strip read.
  struct Operands {
    const int8_t* cells;
    const int32_t* starts;
    const int8_t* run_starts;
    const uint8_t* run_lengths;
    const int64_t* places;
    const int64_t* end;
  };

  template <int Inputs, int Vectors, typename Visit>
  HWY_INLINE static void for_each(const Visit& visit) {
    each<Inputs>([&](int i) HWY_ATTR { each<Vectors>([&](int v) HWY_ATTR { visit(i, v); }); });
  }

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

  /// Calls `finish(sum_of)`, where `sum_of(i, v)` gives a vector of an input's sums.
  template <int Vectors, int Inputs, typename Finish>
  HWY_INLINE static void multiply_team(const Operands& weight,
                                       const int8_t* const (&inputs)[Inputs], Fetch& fetch,
                                       const Finish& finish) {
    Ints sums[Inputs][Vectors];
    for_each<Inputs, Vectors>(
        [&](int i, int v) HWY_ATTR { sums[i][v] = hn::Load(kI32, weight.starts + v * kLanes); });
    const int8_t* cells = weight.cells;
    const int64_t* place = weight.places;
    HWY_UNROLL(1) do {
      prefetch_far(fetch.next);
      add_quad(cells, inputs, *place, sums);
      fetch.next += fetch.step;
      cells += kQuadBytes;
    }
    while (++place != weight.end);
    finish([&](int i, int v) HWY_ATTR { return sums[i][v]; });
  }

  /// The 16-bit sums take all the registers, so the int32 totals wait in memory.
  template <int Vectors, int Inputs, typename Finish>
  HWY_INLINE static void multiply_runs(const Operands& weight,
                                       const int8_t* const (&inputs)[Inputs], Fetch& fetch,
                                       const Finish& finish) {
    HWY_ALIGN int32_t totals[Inputs][Vectors][kLanes];
    const int8_t* cells = weight.cells;
    const int8_t* start = weight.run_starts;
    const uint8_t* length = weight.run_lengths;
    for (const int64_t* place = weight.places;; start += kQuadBytes) {
      Shorts sums[Inputs][Vectors];
      for_each<Inputs, Vectors>([&](int i, int v) HWY_ATTR {
        sums[i][v] = hn::BitCast(kI16, hn::Load(kI8, start + 4 * kLanes * v));
      });
      prefetch_far(fetch.next);
      prefetch_far(fetch.next + kLineBytes);
      fetch.next += *length * fetch.step;
      const int64_t* const stop = place + *length++;
      HWY_UNROLL(1) do {
        add_quad(cells, inputs, place[0], sums);
        add_quad(cells + kQuadBytes, inputs, place[1], sums);
        cells += 2 * kQuadBytes;
        place += 2;
      }
      while (place != stop);
      const auto add_to = [&](const auto& earlier) HWY_ATTR __attribute__((always_inline)) {
        const auto sum_of = [&](int i, int v) HWY_ATTR {
          return hn::Add(widened(sums[i][v]), hn::Load(kI32, earlier(i, v)));
        };
        if (place == weight.end) return finish(sum_of);
        for_each<Inputs, Vectors>([&](int i, int v)
                                      HWY_ATTR { hn::Store(sum_of(i, v), kI32, totals[i][v]); });
      };
      if (start == weight.run_starts) {
        add_to([&](int /*i*/, int v) { return weight.starts + v * kLanes; });
      } else {
        add_to([&](int i, int v) { return totals[i][v]; });
      }
      if (place == weight.end) break;
      asm volatile("" : : "r"(totals) : "memory");  // Keeps the totals out of the registers.
    }
  }

  template <int Vectors, bool HasRuns>
  HWY_NOINLINE HWY_FLATTEN void multiply_strip(const Strip& strip, Fetch& shared_fetch) const {
    const int64_t vector = strip.vector;
    const Operands weight = {tile_.cell(vector, 0),    head_->starts + vector * kLanes,
                             tile_.run_starts(vector), tile_.run_lengths(vector),
                             tile_.places(),           tile_.places() + head_->quads};
    const Output& out = *strip.out;
    const int64_t stride = out.stride;
    // An implicit constructor would be compiled for no instruction set.
    ClampedAffine epilogues[Vectors] = {};
    for (int v = 0; strip.finishes && v < Vectors; ++v) {
      ClampedAffine& own = epilogues[v] = ClampedAffine::of(out, (vector + v) * kLanes);
      if (out.y != nullptr) continue;
      own = own.for_codes(out.codes, (vector + v) * kLanes);
      // The sums are finite, so only these could make a NaN.
      if (!hn::AllTrue(kF32, hn::IsFinite(hn::Add(own.scale, own.bias)))) *out.codes.has_nan = true;
    }
    Fetch fetch = shared_fetch;
    int64_t first = 0;
    const auto multiply = [&]<int Inputs>() HWY_ATTR __attribute__((always_inline)) {
      const int64_t place = first * stride + vector * kLanes;
      for (const float* floats : {static_cast<const float*>(out.y), out.epilogue.residual}) {
        if (floats == nullptr || strip.finishes) continue;
        each<Inputs>([&](int i) HWY_ATTR {
          prefetch_near(reinterpret_cast<const std::byte*>(floats + place + i * stride),
                        sizeof(Floats) * Vectors);
        });
      }
      if (const uint8_t* const skip = out.epilogue.code_residual.data)
        each<Inputs>([&](int i) HWY_ATTR { hwy::Prefetch(skip + place + i * stride); });
      const auto finish = [&](const auto& sum_of) HWY_ATTR __attribute__((always_inline)) {
        const auto result = [&](int i, int v) HWY_ATTR {
          Floats y = epilogues[v](hn::ConvertTo(kF32, sum_of(i, v)));
          fence(y);
          return y;
        };
        if (strip.finishes && out.y != nullptr) {
          float* const y = out.y + place;
          return for_each<Inputs, Vectors>([&](int i, int v) HWY_ATTR {
            hn::StoreU(result(i, v), kF32, y + i * stride + v * kLanes);
          });
        }
        if (strip.finishes) {
          uint16_t* const codes = reinterpret_cast<uint16_t*>(out.codes.data) + place;
          return each<Inputs>([&](int i) HWY_ATTR {
            Floats y[Vectors];
            each<Vectors>([&](int v) HWY_ATTR { y[v] = result(i, v); });
            store_wide_codes(y, codes + i * stride, kLanes);
          });
        }
        float* const sums = strip.sums + first * kStaticTileRows;
        for_each<Inputs, Vectors>([&](int i, int v) HWY_ATTR {
          hn::Store(hn::ConvertTo(kF32, sum_of(i, v)), kF32,
                    sums + i * kStaticTileRows + v * kLanes);
        });
      };
      const int8_t* inputs[Inputs];
      each<Inputs>([&](int i) { inputs[i] = reinterpret_cast<const int8_t*>(strip.x[first + i]); });
      if constexpr (HasRuns) return multiply_runs<Vectors>(weight, inputs, fetch, finish);
      multiply_team<Vectors>(weight, inputs, fetch, finish);
    };
    constexpr int kMost = team_size(HasRuns);
    for (; first + kMost <= strip.count; first += kMost) multiply.template operator()<kMost>();
    if (first < strip.count) with_count<kMost - 1>(strip.count - first, multiply);
    shared_fetch = fetch;
  }

  StaticTile tile_;
  const StaticTile::Head* head_;
};

/// Unpacks as many tiles as `scratch` holds, and takes all inputs through those, a batch at a time.
/// So a small weight writes its outputs in the order of their addresses.
inline void matmul_static(const Panels& weight, const StaticInputs& inputs, const Output& out,
                          StaticTiles room) {
  const std::span<std::byte> scratch = room.memory;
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
    for (int64_t i = 0; i < tiles; ++i, first += kStaticTileRows) {
      if (!room.are_filled) tile(i).fill(weight, inputs, first, out);
    }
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
