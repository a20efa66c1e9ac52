#include "torchsmash/hub/models/quantized_cache.h"

#include <ATen/EmptyTensor.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/device/cpu_kernels.h"
#include "torchsmash/hub/models/layer_steps.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash::hub {
namespace {

at::Tensor empty_with_last_axis(const at::Tensor& like, int64_t size, at::ScalarType type) {
  at::DimVector shape(like.sizes());
  shape.back() = size;
  return at::detail::empty_cpu(shape, type);
}

}  // namespace

void CacheQuantizer::rotate(const float* x, int64_t count, float* y) const {
  const int64_t largest_power_of_two = row_.size & -row_.size;
  active_kernels().hadamard(x, count, row_.size, nullptr, largest_power_of_two, y);
}

at::Tensor CacheQuantizer::encode(const at::Tensor& vectors) const {
  if (!vectors.is_cpu()) fail("a quantized KV cache runs on the CPU only");
  if (row_.size % 2 != 0) fail("a KV cache cannot be quantized for heads of size {}", row_.size);
  const at::Tensor floats = vectors.to(at::kFloat).contiguous();
  at::Tensor rows = empty_with_last_axis(floats, row_.bytes(), at::kByte);
  const float* const from = floats.data_ptr<float>();
  auto* const to = rows.data_ptr<uint8_t>();
  for_rows(floats.numel() / row_.size, row_.size, [&](int64_t i, int64_t end) {
    for (std::vector<float> rotated(row_.size); i < end; ++i) {
      rotate(from + i * row_.size, 1, rotated.data());
      row_.encode(rotated.data(), to + i * row_.bytes());
    }
  });
  return rows;
}

at::Tensor CacheQuantizer::decode(const at::Tensor& rows) const {
  const at::Tensor bytes = rows.contiguous();
  at::Tensor vectors = empty_with_last_axis(bytes, row_.size, at::kFloat);
  const uint8_t* const from = bytes.data_ptr<uint8_t>();
  auto* const all = vectors.data_ptr<float>();
  for_rows(vectors.numel() / row_.size, row_.size, [&](int64_t first, int64_t end) {
    float* const to = all + first * row_.size;
    active_kernels().decode_cache_rows(row_, from + first * row_.bytes(), end - first, to);
    rotate(to, end - first, to);
  });
  return vectors;
}

at::Tensor CacheQuantizer::attend_token(const at::Tensor& queries, const at::Tensor& keys,
                                        const at::Tensor& values, kernels::Range seen) const {
  const uint8_t* const all_keys = keys.data_ptr<uint8_t>();
  const uint8_t* const all_values = values.data_ptr<uint8_t>();
  return for_sharing_queries(
      queries, keys, seen,
      [&](const float* some, int64_t count, int64_t offset, std::vector<float>& scratch, float* y) {
        const kernels::QuantizedMemory memory = {all_keys + offset, all_values + offset,
                                                 seen.end - seen.begin, row_};
        scratch.resize(count * row_.size + memory.scratch_floats(count));
        rotate(some, count, scratch.data());
        active_kernels().attend_quantized(scratch.data(), count, memory,
                                          &scratch[count * row_.size], y);
        rotate(y, count, y);
      });
}

}  // namespace torchsmash::hub
