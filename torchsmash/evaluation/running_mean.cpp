#include "torchsmash/evaluation/running_mean.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"

namespace torchsmash {

void RunningMean::Sums::add(const at::Tensor& numerators, const at::Tensor& denominators) {
  const auto sum = [](const at::Tensor& terms) { return terms.sum().item<double>(); };
  count += sum(numerators.ne(0) | denominators.ne(0));
  a += sum(numerators);
  b += sum(denominators);
  aa += sum(numerators * numerators);
  ab += sum(numerators * denominators);
  bb += sum(denominators * denominators);
}

std::optional<double> RunningMean::Sums::standard_error() const {
  if (count < 2) return std::nullopt;
  const double ratio = a / b;
  const double residuals = std::max(0.0, aa - 2 * ratio * ab + ratio * ratio * bb);
  return std::sqrt(residuals * count / (count - 1)) / b;
}

void RunningMean::add(const at::Tensor& values, const at::Tensor& weights) {
  if (values.numel() == 0) return;
  const auto by_sample = [](const at::Tensor& tensor) {
    return tensor.to(at::kCPU, at::kDouble).reshape({tensor.dim() == 0 ? 1 : tensor.size(0), -1});
  };
  const at::Tensor numerators = by_sample(values);
  const at::Tensor denominators =
      weights.defined() ? by_sample(weights) : at::ones_like(numerators);
  if (numerators.isnan().any().item<bool>()) fail("a score is NaN");
  values_.add(numerators, denominators);
  samples_.add(numerators.sum(1), denominators.sum(1));
}

MetricResult RunningMean::result() const {
  if (weight() == 0) fail("nothing was scored: the truth is all zeros, or every label is ignored");
  return {.value = samples_.a / samples_.b,
          .standard_error = std::max(samples_.standard_error(), values_.standard_error())};
}

at::Tensor RunningMean::state() const {
  std::vector<double> sums;
  for (const auto sum : Sums::kAll) sums.insert(sums.end(), {samples_.*sum, values_.*sum});
  return at::tensor(sums, at::kDouble);
}

void RunningMean::merge(const at::Tensor& other) {
  const auto* next = other.data_ptr<double>();
  for (const auto sum : Sums::kAll) {
    samples_.*sum += *next++;
    values_.*sum += *next++;
  }
}

MetricResult mean_of(const std::vector<double>& values) {
  RunningMean mean;
  mean.add(at::tensor(values, at::kDouble));
  return mean.result();
}

MetricResult jackknife(int64_t samples, int64_t parts,
                       const std::function<double(const at::Tensor&)>& statistic) {
  const at::Tensor all = at::arange(samples);
  MetricResult result{.value = statistic(all)};
  if (samples < 3) return result;
  parts = std::min(parts, samples);
  std::vector<double> values(parts);
  for (int64_t i = 0; i < parts; ++i)
    values[i] = statistic(all.masked_select(at::floor_divide(all * parts, samples).ne(i)));
  result.standard_error = static_cast<double>(parts - 1) * *mean_of(values).standard_error;
  return result;
}

}  // namespace torchsmash
