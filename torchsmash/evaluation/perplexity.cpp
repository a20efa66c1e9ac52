#include "torchsmash/evaluation/metric.h"
#include "torchsmash/fail.h"

namespace torchsmash {
namespace {

class Perplexity final : public Metric {
 public:
  void begin(const Trial& /*trial*/) override { losses_ = {}; }

  void update(const Batch& batch, const at::Tensor& output) override {
    if (!batch.labels.defined()) fail("perplexity needs labels, and the data has none");
    if (batch.labels.is_floating_point()) fail("perplexity needs integer labels, not floats");
    if (batch.labels.sizes() != output.sizes().slice(0, output.dim() - 1)) {
      fail("perplexity: labels of shape {} do not fit an output of shape {}",
           batch.labels.sizes().vec(), output.sizes().vec());
    }
    const at::Tensor labels = batch.labels.flatten().to(at::kCPU, at::kLong);
    const at::Tensor scored = labels.ne(kIgnoredLabel);
    const at::Tensor outside =
        labels.masked_select(scored & (labels.lt(0) | labels.ge(output.size(-1))));
    if (outside.numel() > 0) {
      fail("perplexity: the label {} is outside the model's {} classes", outside[0].item<int64_t>(),
           output.size(-1));
    }
    const at::Tensor likelihoods =
        log_probabilities(output).gather(1, labels.clamp_min(0).unsqueeze(1));
    losses_.add(-likelihoods.squeeze(1).masked_select(scored));
  }

  std::optional<MetricResult> finish(const Trial& trial) override {
    if (losses_.count() == 0) fail("perplexity: every label is ignored");
    MetricResult result{.value = std::exp(losses_.mean()), .protocol = trial.data.protocol()};
    if (const auto error = losses_.standard_error()) result.standard_error = result.value * *error;
    result.protocol["scored"] = losses_.count();
    return result;
  }

 private:
  RunningMean losses_;
};

}  // namespace

std::unique_ptr<Metric> make_perplexity() { return std::make_unique<Perplexity>(); }

}  // namespace torchsmash
