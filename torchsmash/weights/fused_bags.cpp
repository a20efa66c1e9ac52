#include "torchsmash/weights/fused_bags.h"

#include <ATen/ATen.h>

#include "torchsmash/weights/fused_ops.h"
#include "torchsmash/weights/matrix.h"

namespace torchsmash {

std::vector<at::Tensor> fused_bags(const PackedWeight& table, const Bags& bags,
                                   at::ScalarType type) {
  const at::Tensor& factors = bags.weights;
  if (!bags.indices.is_cpu() || bags.indices.dim() != 1 || bags.offsets.dim() != 1 ||
      bags.offsets.numel() == 0 || !bags.offsets.options().type_equal(bags.indices.options())) {
    return {};
  }
  if (factors.defined() &&
      (bags.takes_mean || needs_gradient(factors, {}) || !factors.is_cpu() ||
       factors.scalar_type() != type || factors.sizes() != bags.indices.sizes())) {
    return {};
  }
  const at::Tensor indices = bags.indices.to(at::kLong).contiguous();
  const at::Tensor offsets = bags.offsets.to(at::kLong).contiguous();
  std::vector<int64_t> starts(offsets.const_data_ptr<int64_t>(),
                              offsets.const_data_ptr<int64_t>() + offsets.numel());
  if (!bags.includes_last_offset) starts.push_back(indices.numel());
  if (starts.size() < 2 || starts.front() != 0 || starts.back() != indices.numel() ||
      !std::ranges::is_sorted(starts))
    return {};

  const int64_t count = std::ssize(starts) - 1;
  const int64_t width = table.columns();
  const at::Tensor weights =
      factors.defined() ? factors.detach().to(at::kFloat).contiguous() : factors;
  const at::Tensor sums = at::zeros({count, width}, at::kFloat);
  const at::Tensor bag_of_index = at::empty_like(indices);
  const at::Tensor sizes = at::zeros({count}, at::kLong);
  const auto* const wanted = indices.const_data_ptr<int64_t>();
  const float* const factor = weights.defined() ? weights.const_data_ptr<float>() : nullptr;
  auto* const owners = bag_of_index.data_ptr<int64_t>();
  auto* const used = sizes.data_ptr<int64_t>();
  for_rows(count, width * indices.numel() / count, [&](int64_t bag, int64_t end) {
    for (std::vector<float> row(width); bag < end; ++bag) {
      auto* const sum = row_of<float>(sums, bag);
      for (int64_t i = starts[bag]; i < starts[bag + 1]; ++i) {
        owners[i] = bag;
        if (bags.padding >= 0 && wanted[i] == bags.padding) continue;
        table.read_row(wanted[i], row.data());
        const float times = factor == nullptr ? 1 : factor[i];
        for (int64_t column = 0; column < width; ++column) sum[column] += times * row[column];
        ++used[bag];
      }
    }
  });
  if (bags.takes_mean) sums.div_(sizes.clamp_min(1).unsqueeze(1));
  const at::ScalarType integer = bags.indices.scalar_type();
  return {table.transform().fold(sums).to(type), bag_of_index.to(integer), sizes.to(integer),
          at::zeros({count}, integer)};
}

}  // namespace torchsmash
