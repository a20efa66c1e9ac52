#include <ATen/ATen.h>

#include "torchsmash/weights/dispatch/fused_ops.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

void add_times(const float* __restrict row, float factor, int64_t width, float* __restrict sum) {
  for (int64_t column = 0; column < width; ++column) sum[column] += factor * row[column];
}

}  // namespace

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
  const at::Tensor indices = bags.indices.to(at::kLong).resolve_neg().contiguous();
  const at::Tensor offsets = bags.offsets.to(at::kLong).resolve_neg().contiguous();
  std::vector<int64_t> starts(offsets.data_ptr<int64_t>(),
                              offsets.data_ptr<int64_t>() + offsets.numel());
  if (!bags.includes_last_offset) starts.push_back(indices.numel());
  if (starts.size() < 2 || starts.front() != 0 || starts.back() != indices.numel() ||
      !std::ranges::is_sorted(starts))
    return {};

  const int64_t count = std::ssize(starts) - 1;
  const int64_t width = table.columns();
  const at::Tensor weights =
      factors.defined() ? factors.detach().to(at::kFloat).resolve_neg().contiguous() : factors;
  const at::Tensor sums = at::zeros({count, width}, at::kFloat);
  const at::Tensor bag_of_index = at::empty_like(indices);
  const at::Tensor sizes = at::zeros({count}, at::kLong);
  const auto* const wanted = indices.data_ptr<int64_t>();
  const float* const factor = weights.defined() ? weights.data_ptr<float>() : nullptr;
  auto* const totals = sums.data_ptr<float>();
  auto* const owners = bag_of_index.data_ptr<int64_t>();
  auto* const used = sizes.data_ptr<int64_t>();
  for_rows(count, width * indices.numel() / count, [&](int64_t bag, int64_t end) {
    // Rows are decoded a few at a time, across bags, into the L1 cache.
    const int64_t at_once = kernels::divide_up(4096, width);
    std::vector<float> rows(at_once * width);
    for (int64_t first = starts[bag]; first < starts[end]; first += at_once) {
      const int64_t last = std::min(first + at_once, starts[end]);
      table.read_rows({wanted + first, wanted + last}, rows.data());
      for (int64_t i = first; i < last; ++i) {
        while (i >= starts[bag + 1]) ++bag;
        owners[i] = bag;
        if (wanted[i] == bags.padding) continue;
        add_times(&rows[(i - first) * width], factor == nullptr ? 1 : factor[i], width,
                  totals + bag * width);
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
