#include "torchsmash/hub/models/layer_steps.h"

#include <ATen/EmptyTensor.h>
#include <ATen/record_function.h>

#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cpu_matmul.h"

namespace torchsmash::hub {

namespace {

template <typename Kernel>
at::Tensor map_rows(const at::Tensor& x, const Kernel& kernel) {
  at::Tensor y = at::detail::empty_cpu(x.sizes(), at::kFloat);
  const int64_t width = x.size(-1);
  const float* const from = x.data_ptr<float>();
  auto* const to = y.data_ptr<float>();
  for_rows(x.numel() / width, width, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) kernel(std::span(from + row * width, width), to + row * width);
  });
  return y;
}

}  // namespace

bool takes_fused_steps(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.is_contiguous() &&
         !at::GradMode::is_enabled() && payload_of(tensor) == nullptr && !is_tracing() &&
         !at::hasCallbacks();
}

at::Tensor fused_rms_norm(const at::Tensor& x, const at::Tensor& weight, float epsilon) {
  return map_rows(x, [epsilon, factors = weight.data_ptr<float>()](auto row, float* y) {
    active_kernels().rms_norm(row, factors, epsilon, y);
  });
}

at::Tensor fused_layer_norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                            float epsilon) {
  return map_rows(x, [epsilon, factors = weight.data_ptr<float>(), shifts = bias.data_ptr<float>()](
                         auto row, float* y) {
    active_kernels().layer_norm({std::span(factors, row.size()), shifts, epsilon}, row.data(), {},
                                y);
  });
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

at::Tensor fused_gelu(at::Tensor x) {
  const int64_t width = x.size(-1);
  auto* const values = x.data_ptr<float>();
  for_rows(x.numel() / width, width, [&](int64_t row, int64_t end) {
    float* const first = values + row * width;
    active_kernels().apply_epilogue(
        {first, width}, end - row,
        {.rows = {0, width},
         .y = first,
         .stride = width,
         .epilogue = {.activation = {kernels::Activation::Kind::kGelu}}});
  });
  return x;
}

void store_token(const at::Tensor& token, int64_t position, const at::Tensor& store) {
  const int64_t bytes = token.size(3) * token.element_size();
  const auto* from = static_cast<const std::byte*>(token.data_ptr());
  std::byte* to = static_cast<std::byte*>(store.data_ptr()) + position * bytes;
  for (int64_t heads = token.size(0) * token.size(2); heads > 0; --heads) {
    std::copy_n(from, bytes, to);
    from += bytes;
    to += store.size(2) * bytes;
  }
}

at::Tensor for_sharing_queries(const at::Tensor& queries, const at::Tensor& keys,
                               kernels::Range seen, AttendHead attend) {
  const int64_t size = queries.size(3);
  const int64_t sharing = queries.size(2) / keys.size(1);
  at::Tensor y = at::detail::empty_cpu({queries.size(0), 1, queries.size(2) * size}, at::kFloat);
  const float* const from = queries.data_ptr<float>();
  auto* const to = y.data_ptr<float>();
  constexpr int64_t kCostOfElement = 8;
  const int64_t cost = kCostOfElement * (seen.end - seen.begin) * size;
  for_rows(queries.numel() / size, cost, [&](int64_t head, int64_t end) {
    std::vector<float> scratch;
    for (int64_t count = 0; head < end; head += count) {
      count = std::min(end - head, sharing - head % sharing);
      const int64_t offset = (head / sharing * keys.size(2) + seen.begin) * keys.size(3);
      attend(from + head * size, count, offset, scratch, to + head * size);
    }
  });
  return y;
}

at::Tensor attend_token(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                        kernels::Range seen) {
  const kernels::Memory first = {keys.data_ptr<float>(), values.data_ptr<float>(),
                                 seen.end - seen.begin, queries.size(3)};
  return for_sharing_queries(
      queries, keys, seen,
      [&](const float* some, int64_t count, int64_t offset, std::vector<float>& scores, float* y) {
        scores.resize(count * first.length);
        active_kernels().attend(
            some, count, {first.keys + offset, first.values + offset, first.length, first.size},
            scores.data(), y);
      });
}

}  // namespace torchsmash::hub
