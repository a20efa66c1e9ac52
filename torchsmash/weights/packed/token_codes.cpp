#include "torchsmash/weights/packed/token_codes.h"

#include "torchsmash/base/thread_mode.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cpu_static.h"

namespace torchsmash {

bool TokenCodes::suits(const CpuMatmul& matmul, const InputTransform& transform, int64_t count) {
  constexpr int64_t kMinRotation = 64;  // A smaller one leaves an outlier too large for one scale.
  constexpr int kMaxBits = 6;           // The error of a finer weight would not hide the inputs'.
  constexpr int64_t kMinInputs = 64;    // Fewer would not make up for unpacking the weight.
  const kernels::PanelLayout& layout = matmul.panels().layout;
  return ThreadMode::has(ThreadMode::kPerToken) && matmul.quantizes_inputs() &&
         supports_static(layout) && layout.bits <= kMaxBits && transform.range.bits == 0 &&
         transform.rotation >= kMinRotation &&
         (count >= kMinInputs || ThreadMode::has(ThreadMode::kQualityCheck));
}

TokenCodes::TokenCodes(InputTransform transform, const at::Tensor& x)
    : transform_(std::move(transform)),
      codes_(empty_codes(x.sizes())),
      steps_(x.numel() / x.size(-1)) {
  const int64_t columns = x.size(-1);
  const float* const from = x.data_ptr<float>();
  auto* const to = codes_.data_ptr<uint8_t>();
  for_rows(std::ssize(steps_), 2 * columns, [&](int64_t token, int64_t end) {
    std::vector<float> transformed(columns);
    for (; token < end; ++token) {
      transform_.apply(from + token * columns, 1, columns, transformed.data());
      steps_[token] = active_kernels().round_token(transformed, to + token * columns);
    }
  });
}

void TokenCodes::multiply(const CpuMatmul& matmul, const kernels::Output& out) const {
  multiply_static(matmul.panels(),
                  {.x = codes_.data_ptr<uint8_t>(),
                   .count = std::ssize(steps_),
                   .stride = codes_.size(-1),
                   .zero_point = kernels::kTokenZeroPoint,
                   .steps = steps_.data()},
                  out);
}

}  // namespace torchsmash
