#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/evaluation/metrics/comparison.h"

namespace torchsmash {
namespace {

// A sketch of a distribution holds its top classes, the mass of the tail, and classes sampled from
// that tail. Without the samples, the divergence within the tail would be missed.
constexpr int64_t kTop = 256;
constexpr int64_t kDrawn = 64;
constexpr int64_t kKept = kTop + kDrawn;
constexpr int64_t kSketchWidth = 2 * kKept + 1;  // Classes, log-probabilities and log tail mass.

constexpr int64_t kExactBytes = int64_t{2} << 30U;

/// Returns the terms of KL(p || q). A term is zero where p is zero, instead of 0 * inf.
at::Tensor terms(const at::Tensor& log_p, const at::Tensor& log_q) {
  const at::Tensor p = log_p.exp();
  return (log_p - log_q).mul_(p).masked_fill_(p.eq(0), 0);
}

at::Tensor without_top(const at::Tensor& logs, const at::Tensor& classes) {
  return logs.scatter(1, classes.slice(1, 0, kTop), -INFINITY);
}

at::Tensor sketch_of(const at::Tensor& log_p, const at::Generator& generator) {
  const at::Tensor top = std::get<1>(log_p.topk(kTop, 1, /*largest=*/true, /*sorted=*/false));
  const at::Tensor tail = without_top(log_p, top);
  const at::Tensor log_mass = tail.logsumexp(1, /*keepdim=*/true);
  const at::Tensor cumulative = tail.exp().cumsum(1);
  // This is systematic sampling. Rounding errors must not push a draw past the end.
  const at::Tensor shares =
      (at::arange(kDrawn) + at::rand({log_p.size(0), 1}, generator)) * ((1 - 1e-6) / kDrawn);
  const at::Tensor drawn =
      at::searchsorted(cumulative, shares * cumulative.slice(1, -1), false, /*right=*/true);
  const at::Tensor classes = at::cat({top, drawn.clamp_max(log_p.size(1) - 1)}, 1);
  return at::cat({classes.to(at::kFloat), log_p.gather(1, classes), log_mass}, 1);
}

/// Returns an unbiased estimate of each row's divergence.
at::Tensor divergence_from(const at::Tensor& sketch, const at::Tensor& all_q) {
  const at::Tensor classes = sketch.slice(1, 0, kKept).to(at::kLong);
  const at::Tensor log_p = sketch.slice(1, kKept, -1);
  const at::Tensor log_q = all_q.gather(1, classes);
  const at::Tensor tail_p = sketch.slice(1, -1);
  const at::Tensor tail_q = without_top(all_q, classes).logsumexp(1, /*keepdim=*/true);
  const at::Tensor coarse =
      terms(log_p.slice(1, 0, kTop), log_q.slice(1, 0, kTop)).sum(1, true) + terms(tail_p, tail_q);
  // Within the tail, q / p - 1 is a control variate with mean zero. It cancels most of the noise
  // where the distributions are close, but adds some where they are not.
  const at::Tensor ratios = (log_q.slice(1, kTop) - tail_q) - (log_p.slice(1, kTop) - tail_p);
  const at::Tensor within = (at::where(coarse.lt(0.5), ratios.expm1(), 0) - ratios).mean(1, true);
  const at::Tensor mass = tail_p.exp();
  return (coarse + (mass * within).masked_fill(mass.eq(0) | coarse.isinf(), 0)).squeeze(1);
}

class KlDivergence final : public MeanComparison {
 public:
  KlDivergence(const MetricInfo& info, const nlohmann::json& options)
      : MeanComparison(info, "pairwise_y_gt"), classes_(options.at("classes").get<std::string>()) {}

  bool scores_classes() const override { return true; }

  void reset() override {
    MeanComparison::reset();
    is_sketched_.reset();
  }
  std::vector<at::Tensor> state() const override {
    return {mean.state(), at::scalar_tensor(is_sketched_ == true, at::kBool)};
  }
  void merge(const std::vector<at::Tensor>& other) override {
    mean.merge(other[0]);
    if (other[1].item<bool>()) is_sketched_ = true;
  }

  at::Tensor summarize(const at::Tensor& reference, int64_t batches) override {
    const ClassScores scores(reference);
    if (!is_sketched_) {
      const bool is_large = classes_ == "top" ||
                            (classes_ == "auto" && 4 * reference.numel() * batches > kExactBytes);
      // A sketch stores class ids as float32, which is exact up to 2^24.
      is_sketched_ = is_large && scores.classes() > kSketchWidth && scores.classes() <= (1 << 24);
    }
    if (!*is_sketched_ || scores.classes() <= kSketchWidth) return reference;
    // Each batch gets a new generator, so that its sketch is the same in any process.
    const at::Generator generator = at::detail::createCPUGenerator(0);
    return scores.map(
        [&](const at::Tensor& log_p, int64_t) { return sketch_of(log_p, generator); });
  }

  MetricResult compute() override {
    MetricResult result = mean.result();
    result.value = std::max(0.0, result.value);
    result.protocol = {
        {"scored", std::llround(mean.weight())},
        {"classes", is_sketched_ == true ? fmt::format("top {} and the rest", kTop) : "all"}};
    if (is_sketched_ == true) result.protocol["drawn_from_the_rest"] = kDrawn;
    return result;
  }

 private:
  void compare(const at::Tensor& output, const at::Tensor& truth) override {
    const ClassScores q(output);
    if (is_pairwise() && truth.size(-1) == kSketchWidth && q.classes() > kSketchWidth) {
      is_sketched_ = true;
      const at::Tensor sketches = truth.reshape({-1, kSketchWidth}).cpu();
      mean.add(q.map([&](const at::Tensor& log_q, int64_t first) {
        return divergence_from(sketches.narrow(0, first, log_q.size(0)), log_q);
      }));
      return;
    }
    if (output.sizes() != truth.sizes()) check_alike(output, truth);
    const ClassScores p(truth);
    mean.add(q.map([&](const at::Tensor& log_q, int64_t first) {
      return terms(p.log_probabilities(first, log_q.size(0)), log_q).sum(1);
    }));
  }

  std::string classes_;
  std::optional<bool> is_sketched_;
};

}  // namespace

MetricEntries divergence_metrics() {
  return {{{"kl_divergence", "nats"},
           "mean KL divergence of each prediction from the first model's",
           {{"classes",
             "auto",
             "what is kept of the first model; auto is all up to 2 GiB",
             {"auto", "all", "top"}}},
           maker<KlDivergence>()}};
}

}  // namespace torchsmash
