#include "torchsmash/hub/models/layer_steps.h"

#include <ATen/EmptyTensor.h>
#include <ATen/record_function.h>

#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cpu_matmul.h"

namespace torchsmash::hub {

bool takes_fused_steps(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.is_contiguous() &&
         !at::GradMode::is_enabled() && payload_of(tensor) == nullptr && !is_tracing() &&
         !at::hasCallbacks();
}

at::Tensor fused_rms_norm(const at::Tensor& x, const at::Tensor& weight, float epsilon) {
  at::Tensor y = at::detail::empty_cpu(x.sizes(), at::kFloat);
  const int64_t width = x.size(-1);
  const float* const from = x.data_ptr<float>();
  const float* const factors = weight.data_ptr<float>();
  auto* const to = y.data_ptr<float>();
  for_rows(x.numel() / width, width, [&](int64_t row, int64_t end) {
    for (; row < end; ++row)
      active_kernels().rms_norm(std::span(from + row * width, width), factors, epsilon,
                                to + row * width);
  });
  return y;
}

void fused_rope(const at::Tensor& x, const at::Tensor& cosines, const at::Tensor& sines) {
  const int64_t tokens = x.size(1);
  const int64_t heads = x.size(2);
  const int64_t size = x.size(3);
  auto* const values = x.data_ptr<float>();
  const float* const cos = cosines.data_ptr<float>();
  const float* const sin = sines.data_ptr<float>();
  for_rows(x.numel() / size, size, [&](int64_t head, int64_t end) {
    for (; head < end; ++head) {
      const int64_t angles = head / heads % tokens * size / 2;
      active_kernels().rotate_pairs(std::span(values + head * size, size), cos + angles,
                                    sin + angles);
    }
  });
}

void fused_silu_product(const at::Tensor& x, const at::Tensor& other) {
  auto* const values = x.data_ptr<float>();
  const float* const factors = other.data_ptr<float>();
  for_rows(x.numel(), 1, [&](int64_t begin, int64_t end) {
    active_kernels().silu_product({values + begin, values + end}, factors + begin);
  });
}

void store_token(const at::Tensor& token, int64_t position, const at::Tensor& store) {
  const int64_t size = token.size(3);
  const float* from = token.data_ptr<float>();
  float* to = store.data_ptr<float>() + position * size;
  for (int64_t left = token.numel(); left > 0; left -= size, from += size, to += store.stride(1))
    std::copy_n(from, size, to);
}

at::Tensor attend_token(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                        int64_t length) {
  const int64_t size = queries.size(3);
  const int64_t sharing = queries.size(2) / keys.size(1);
  at::Tensor y = at::detail::empty_cpu({queries.size(0), 1, queries.size(2) * size}, at::kFloat);
  const float* const from = queries.data_ptr<float>();
  const kernels::Memory first = {keys.data_ptr<float>(), values.data_ptr<float>(), length, size};
  auto* const to = y.data_ptr<float>();
  constexpr int64_t kCostOfElement = 8;
  for_rows(queries.numel() / size, kCostOfElement * length * size, [&](int64_t head, int64_t end) {
    std::vector<float> scores(sharing * length);
    for (int64_t count = 0; head < end; head += count) {
      count = std::min(end - head, sharing - head % sharing);
      const int64_t offset = head / sharing * keys.stride(1);
      active_kernels().attend(from + head * size, count,
                              {first.keys + offset, first.values + offset, length, size},
                              scores.data(), to + head * size);
    }
  });
  return y;
}

}  // namespace torchsmash::hub
