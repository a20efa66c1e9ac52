#include <ATen/ATen.h>

#include "torchsmash/evaluation/metric.h"
#include "torchsmash/fail.h"

namespace torchsmash {
namespace {

/// Past this size the reference keeps only its likeliest classes, and the rest as one. That gives
/// a lower bound of the divergence, and the result's protocol says so.
constexpr int64_t kExactBytes = int64_t{2} << 30U;
constexpr int64_t kTopClasses = 256;

/// The log-probabilities of `classes`, then of all others together.
at::Tensor with_tail(const at::Tensor& all, const at::Tensor& classes) {
  const at::Tensor tail = all.scatter(1, classes, -INFINITY).logsumexp(1, /*keepdim=*/true);
  return at::cat({all.gather(1, classes), tail}, 1);
}

class KlDivergence final : public Metric {
 public:
  void begin(const Trial& trial) override {
    recording_ = trial.is_reference;
    batches_ = trial.data.size();
    next_ = 0;
    divergences_ = {};
    if (!recording_) return;
    reference_.clear();
    reference_name_ = trial.model.name();
  }

  void update(const Batch& /*batch*/, const at::Tensor& output) override {
    if (recording_) {
      record(output);
      return;
    }
    const Reference& reference = reference_.at(next_++);
    if (output.sizes() != reference.shape) {
      fail("kl_divergence: the output has shape {}, but that of {} had {}", output.sizes().vec(),
           reference_name_, reference.shape);
    }
    at::Tensor q = log_probabilities(output);
    if (!exact_) q = with_tail(q, reference.classes.to(at::kLong));
    const at::Tensor p = reference.log_probabilities.exp();
    // A class that the reference rules out adds nothing, although its term reads 0 * inf.
    divergences_.add(
        q.neg_().add_(reference.log_probabilities).mul_(p).masked_fill_(p.eq(0), 0).sum(1));
  }

  std::optional<MetricResult> finish(const Trial& trial) override {
    if (recording_) return std::nullopt;
    MetricResult result{.value = std::max(0.0, divergences_.mean()),
                        .standard_error = divergences_.standard_error(),
                        .protocol = trial.data.protocol()};
    result.protocol["reference"] = reference_name_;
    result.protocol["scored"] = divergences_.count();
    result.protocol["classes"] = exact_ ? "all" : fmt::format("top {} and the rest", kTopClasses);
    return result;
  }

 private:
  struct Reference {
    std::vector<int64_t> shape;
    at::Tensor log_probabilities;
    at::Tensor classes;
  };

  void record(const at::Tensor& output) {
    if (reference_.empty()) {
      exact_ = output.size(-1) <= 2 * kTopClasses || 4 * output.numel() * batches_ <= kExactBytes;
    }
    Reference reference{output.sizes().vec(), log_probabilities(output)};
    if (!exact_) {
      const at::Tensor classes = std::get<1>(reference.log_probabilities.topk(kTopClasses));
      reference.log_probabilities = with_tail(reference.log_probabilities, classes);
      reference.classes = classes.to(at::kInt);
    }
    reference_.push_back(std::move(reference));
  }

  std::vector<Reference> reference_;
  std::string reference_name_;
  bool exact_ = true;
  bool recording_ = true;
  int64_t batches_ = 0;
  size_t next_ = 0;
  RunningMean divergences_;
};

}  // namespace

std::unique_ptr<Metric> make_kl_divergence() { return std::make_unique<KlDivergence>(); }

}  // namespace torchsmash
