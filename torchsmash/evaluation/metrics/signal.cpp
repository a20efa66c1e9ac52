// Metrics that compare any two tensors of the same shape.
#include <ATen/ATen.h>

#include "torchsmash/evaluation/metrics/comparison.h"
#include "torchsmash/model/logits.h"

namespace torchsmash {
namespace {

using nlohmann::json;

/// Returns the dot product of `a` and `b` for each sample.
at::Tensor inner_products(const at::Tensor& a, const at::Tensor& b) {
  const int64_t samples = a.dim() == 0 ? 1 : a.size(0);
  return (a.to(at::kDouble) * b.to(at::kDouble)).reshape({samples, -1}).sum(1);
}

at::Tensor squared_errors(const at::Tensor& output, const at::Tensor& truth) {
  check_alike(output, truth);
  const at::Tensor errors = output.to(at::kDouble) - truth.to(at::kDouble);
  return inner_products(errors, errors);
}

void add_cosines(RunningMean& mean, const at::Tensor& output, const at::Tensor& truth) {
  check_alike(output, truth);
  const at::Tensor own = inner_products(output, output);
  const at::Tensor other = inner_products(truth, truth);
  // Two zero vectors have a similarity of 1. A zero and a nonzero vector have 0.
  mean.add((inner_products(output, truth) / (own * other).sqrt())
               .nan_to_num(0)
               .masked_fill((own + other).eq(0), 1));
}

void add_powers(RunningMean& mean, const at::Tensor& output, const at::Tensor& truth) {
  mean.add(squared_errors(output, truth), inner_products(truth, truth));
}

/// Converts a noise-to-signal ratio to an SNR in decibels. Zero noise gives infinity.
MetricResult in_decibels(MetricResult ratio) {
  if (ratio.standard_error) *ratio.standard_error *= 10 / std::log(10) / ratio.value;
  if (ratio.value == 0) ratio.protocol["identical"] = true;
  ratio.value = -10 * std::log10(ratio.value);
  return ratio;
}

/// Compares outputs element by element. Very large ones, such as the logits over a vocabulary, are
/// subsampled along the last axis.
class SignalMean final : public MeanComparison {
 public:
  using Add = void (*)(RunningMean&, const at::Tensor& output, const at::Tensor& truth);

  SignalMean(const MetricInfo& info, const json& /*options*/, Add add, bool is_snr)
      : MeanComparison(info, "pairwise_y_gt"), add_(add), is_snr_(is_snr) {}

  at::Tensor summarize(const at::Tensor& reference, int64_t batches) override {
    constexpr int64_t kMinWidth = 4096;
    constexpr int64_t kMaxWholeBytes = int64_t{2} << 30U;
    const bool is_large = reference.dim() > 1 && reference.size(-1) >= kMinWidth &&
                          4 * reference.numel() * batches > kMaxWholeBytes;
    return is_large ? thinned(reference) : reference;
  }

  MetricResult compute() override {
    MetricResult result = mean.result();
    if (is_thinned_) result.protocol["last_axis_stride"] = kStride;
    return is_snr_ ? in_decibels(result) : result;
  }

 private:
  static constexpr int64_t kStride = 61;

  static at::Tensor thinned(const at::Tensor& values) {
    return values.slice(-1, 0, std::nullopt, kStride);
  }

  void compare(const at::Tensor& whole, const at::Tensor& truth) override {
    is_thinned_ = is_pairwise() && whole.dim() > 1 && whole.sizes() != truth.sizes() &&
                  thinned(whole).sizes() == truth.sizes() && whole.size(-1) > kStride;
    at::Tensor output = is_thinned_ ? thinned(whole) : whole;
    at::Tensor original = truth;
    if (output.sizes() == truth.sizes()) clear_ruled_out(original, output);
    add_(mean, output, original);
  }

  Add add_;
  bool is_snr_;
  bool is_thinned_ = false;
};

class Mse : public MeanComparison {
 public:
  Mse(const MetricInfo& info, const json& /*options*/) : MeanComparison(info, "pairwise_y_gt") {}

 protected:
  void compare(const at::Tensor& output, const at::Tensor& truth) override {
    const at::Tensor sums = squared_errors(output, truth);
    const int64_t elements = output.numel() / sums.numel();
    mean.add(sums, at::full_like(sums, elements));
  }
};

class Psnr final : public Mse {
 public:
  Psnr(const MetricInfo& info, const json& options) : Mse(info, options), range_(options) {}

  MetricResult compute() override {
    MetricResult result = in_decibels(mean.result());
    result.protocol.update(range_.protocol());
    return result;
  }

 private:
  void compare(const at::Tensor& output, const at::Tensor& truth) override {
    Mse::compare(range_.scaled(output), range_.scaled(truth));
  }

  PixelRange range_;
};

}  // namespace

MetricEntries signal_metrics() {
  return {{{"cosine_similarity", "cosine", true},
           "mean cosine between each sample's output and the first model's",
           {},
           maker<SignalMean>(add_cosines, /*is_snr=*/false)},
          {{"mse", "squared units"},
           "mean squared difference from the first model's output",
           {},
           maker<Mse>()},
          {{"sqnr", "dB", true},
           "power of the first model's output over that of the difference",
           {},
           maker<SignalMean>(add_powers, /*is_snr=*/true)},
          {{"psnr", "dB", true},
           "squared range over the mean squared difference",
           PixelRange::options(),
           maker<Psnr>()}};
}

}  // namespace torchsmash
