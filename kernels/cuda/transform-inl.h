// Prepares a layer's inputs in one launch: thresholds, scales, a rotation and a fixed range.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/cuda/floats-inl.h"

namespace torchsmash::kernels::cuda {
namespace {

/// The values that a block takes, which are whole blocks of the rotation.
constexpr int span_of(const Transform& t) { return std::max(t.rotation, 2 * kThreads); }

TORCHSMASH_DEVICE float factor_at(const Factors& factors, int64_t index, float otherwise) {
  return factors.data == nullptr ? otherwise
                                 : ptx::load<float>(factors.data + index % factors.period);
}

TORCHSMASH_DEVICE float scaled_input(const Transform& t, int64_t index) {
  const float value = load_float(t.x, index);
  const float scale = factor_at(t.scales, index, 1);
  return std::abs(value) < factor_at(t.thresholds, index, 0) ? 0 : value * scale;
}

/// `norm` is one over the root of the rotation's size.
TORCHSMASH_KERNEL void transform(Transform t, float norm) {
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
  const int span = span_of(t);
  const int shared = ptx::shared_start();
  const int64_t first = int64_t{ptx::block_x()} * span;
  for (int i = ptx::thread_x(); i < span; i += kThreads)
    ptx::store_shared(shared + 4 * i,
                      first + i < t.count ? scaled_input(t, first + i) * norm : 0.F);
  for (int half = 1; half < t.rotation; half *= 2) {
    ptx::barrier();
    for (int i = ptx::thread_x(); i < span / 2; i += kThreads) {
      const int low = 2 * i - (i & (half - 1));
      const auto a = ptx::load_shared<float>(shared + 4 * low);
      const auto b = ptx::load_shared<float>(shared + 4 * (low + half));
      ptx::store_shared(shared + 4 * low, a + b);
      ptx::store_shared(shared + 4 * (low + half), a - b);
    }
  }
  ptx::barrier();
  for (int i = ptx::thread_x(); i < span && first + i < t.count; i += kThreads) {
    auto value = ptx::load_shared<float>(shared + 4 * i);
    if (t.step > 0) value = std::rint(std::clamp(value * (1 / t.step), t.low, t.high)) * t.step;
    store_float(t.out, first + i, value);
  }
}

inline void launch_transform(const Target& target, const Transform& t) {
  if (t.count == 0) return;
  const int span = span_of(t);
  ptx::launch(target,
              {.blocks = static_cast<int>((t.count + span - 1) / span),
               .shared_bytes = 4 * span,
               .starts_early = true},
              transform, t, static_cast<float>(1 / std::sqrt(std::max(t.rotation, 1))));
}

}  // namespace
}  // namespace torchsmash::kernels::cuda
