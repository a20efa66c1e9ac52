#include "torchsmash/evaluation/metric.h"

#include "torchsmash/fail.h"
#include "torchsmash/io/text.h"

namespace torchsmash {

std::span<const MetricEntry> metric_table() {
  using enum MetricEntry::Needs;
  static constexpr MetricEntry kMetrics[] = {
      {"perplexity", "per token", "exp of the mean negative log-likelihood of the labels", kOutputs,
       make_perplexity},
      {"kl_divergence", "nats", "mean KL divergence of each prediction from the first model's",
       kOutputs, make_kl_divergence},
      {"latency", "ms", "median time of a call on the first batch", kData, make_latency},
      {"disk_memory", "MB", "size of the model's files, in millions of bytes", kNothing,
       make_disk_memory},
  };
  return kMetrics;
}

const MetricEntry& find_metric(std::string_view name) {
  std::vector<std::string> names;
  for (const MetricEntry& entry : metric_table()) {
    if (entry.name == normalized(name)) return entry;
    names.emplace_back(entry.name);
  }
  fail_unknown("metric", name, names);
}

void RunningMean::add(const at::Tensor& values) {
  const at::Tensor wide = values.to(at::kDouble);
  count_ += wide.numel();
  sum_ += wide.sum().item<double>();
  squares_ += wide.square().sum().item<double>();
}

std::optional<double> RunningMean::standard_error() const {
  if (count_ < 2) return std::nullopt;
  const auto n = static_cast<double>(count_);
  return std::sqrt(std::max(0.0, squares_ / n - mean() * mean()) / (n - 1));
}

at::Tensor log_probabilities(const at::Tensor& scores) {
  return scores.reshape({-1, scores.size(-1)}).log_softmax(-1, at::kFloat).cpu();
}

}  // namespace torchsmash
