#include "torchsmash/weights/packed/cpu_attention.h"

#include <ATen/Parallel.h>

#include <cmath>

#include "torchsmash/base/parallel.h"
#include "torchsmash/device/cpu_kernels.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/output_memory.h"

namespace torchsmash {
namespace {

template <typename T>
kernels::Rows<const T> head_rows(const at::Tensor& tensor, int64_t sample, int64_t head,
                                 int64_t first = 0) {
  return {tensor.data_ptr<T>() + sample * tensor.stride(0) + head * tensor.stride(1) +
              first * tensor.stride(2),
          tensor.stride(2)};
}

/// Returns the mask of some queries as contiguous addends, which it writes to `scratch` if it must.
kernels::Rows<const float> mask_rows(const at::Tensor& mask, int64_t sample, int64_t head,
                                     kernels::Range queries, float* scratch) {
  if (!mask.defined()) return {};
  const int64_t length = mask.size(3);
  const int64_t step = mask.stride(3);
  const bool is_float = mask.scalar_type() == at::kFloat;
  if (is_float && step == 1) return head_rows<float>(mask, sample, head, queries.begin);
  const bool repeats = mask.stride(2) == 0;
  for (int64_t i = 0; i < (repeats ? 1 : queries.end - queries.begin); ++i) {
    float* const to = scratch + i * length;
    if (is_float) {
      const float* const from = head_rows<float>(mask, sample, head, queries.begin)[i];
      for (int64_t t = 0; t < length; ++t) to[t] = from[t * step];
    } else {
      const bool* const from = head_rows<bool>(mask, sample, head, queries.begin)[i];
      for (int64_t t = 0; t < length; ++t) to[t] = from[t * step] ? 0 : -INFINITY;
    }
  }
  return {scratch, repeats ? 0 : length};
}

}  // namespace

at::Tensor attend_on_cpu(const Attention& attention) {
  using kernels::kQueriesPerPass;
  const auto& [queries, keys, values, mask, scale, is_causal, may_round] = attention;
  const kernels::KernelSet& set = active_kernels();
  const int64_t heads = queries.size(1);
  const int64_t count = queries.size(2);
  const int64_t size = queries.size(3);
  const int64_t heads_per_key = heads / keys.size(1);
  const kernels::PackedMemory shape = {nullptr, keys.size(2), size};
  const int64_t score_floats = shape.scratch_floats();
  const int64_t passes = kernels::divide_up(count, kQueriesPerPass);
  const int64_t tasks = queries.size(0) * heads * passes;
  const int64_t threads =
      std::clamp<int64_t>(queries.numel() * shape.length / kGrain, 1, at::get_num_threads());
  const at::Tensor scratch = empty_output({threads, shape.floats() + 2 * score_floats});
  const at::Tensor result = empty_output({queries.size(0), count, heads, size});
  auto* const y = result.data_ptr<float>();
  parallel_for(0, threads, 1, [&](int64_t thread, int64_t end) {
    const kernels::PackedMemory memory = {row_of<float>(scratch, thread), shape.length, size};
    float* const scores = memory.data + memory.floats();
    const kernels::AttentionKernels* kernel = nullptr;
    for (int64_t task = tasks * thread / threads; task < tasks * end / threads; ++task) {
      const int64_t sample = task / passes / heads;
      const int64_t head = task / passes % heads;
      if (kernel == nullptr || task % passes == 0) {
        const auto own_keys = head_rows<float>(keys, sample, head / heads_per_key);
        const auto own_values = head_rows<float>(values, sample, head / heads_per_key);
        const kernels::Queries all = {head_rows<float>(queries, sample, head), count, scale};
        const bool rounds = may_round && set.suits_int16(all, own_keys, own_values, memory);
        const auto* const wanted = rounds ? &set.int16_attention : &set.float_attention;
        if (std::exchange(kernel, wanted) != wanted || head % heads_per_key == 0)
          wanted->pack(own_keys, own_values, memory);
      }
      const int64_t first = task % passes * kQueriesPerPass;
      const int64_t last = std::min(count, first + kQueriesPerPass);
      kernel->attend({.x = head_rows<float>(queries, sample, head, first),
                      .count = last - first,
                      .scale = scale,
                      .mask = mask_rows(mask, sample, head, {first, last}, scores + score_floats),
                      .causal_length = is_causal ? first + 1 : 0},
                     memory, scores,
                     {y + ((sample * count + first) * heads + head) * size, heads * size});
    }
  });
  return result.transpose(1, 2);
}

}  // namespace torchsmash
