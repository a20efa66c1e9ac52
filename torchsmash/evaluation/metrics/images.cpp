// Image metrics that need no neural network.
#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/evaluation/metrics/comparison.h"

namespace torchsmash {
namespace {

constexpr int64_t kWindow = 11;
constexpr int64_t kHalf = kWindow / 2;

void check_size(const at::Tensor& images, int64_t least) {
  if (std::min(images.size(2), images.size(3)) < least)
    fail("it needs images of at least {0} x {0}, not {1} x {2}", least, images.size(2),
         images.size(3));
}

/// Applies a kernel [height, width] to each channel, with mirrored edges.
at::Tensor filtered(const at::Tensor& images, const at::Tensor& kernel) {
  const int64_t rows = kernel.size(0) / 2;
  const int64_t columns = kernel.size(1) / 2;
  const at::Tensor kernels = kernel.to(images.options()).repeat({images.size(1), 1, 1, 1});
  return at::conv2d(at::reflection_pad2d(images, {columns, columns, rows, rows}), kernels, {},
                    {1, 1}, at::IntArrayRef{0, 0}, {1, 1}, images.size(1));
}

at::Tensor blurred(const at::Tensor& images) {
  constexpr double kSigma = 1.5;
  const at::Tensor bell =
      (at::arange(-kHalf, kHalf + 1, at::kDouble) / kSigma).square().mul(-0.5).softmax(0);
  return filtered(filtered(images, bell.unsqueeze(0)), bell.unsqueeze(1));
}

/// Computes the luminance and contrast-structure terms of SSIM at each pixel (Wang et al. 2004).
struct Similarity {
  Similarity(const at::Tensor& a, const at::Tensor& b) {
    constexpr double kLuminanceFloor = 0.01 * 0.01;
    constexpr double kContrastFloor = 0.03 * 0.03;
    const at::Tensor mean_a = blurred(a);
    const at::Tensor mean_b = blurred(b);
    const at::Tensor variances = (blurred(a * a) - mean_a * mean_a).clamp_min(0) +
                                 (blurred(b * b) - mean_b * mean_b).clamp_min(0);
    const at::Tensor covariance = blurred(a * b) - mean_a * mean_b;
    luminance = (2 * mean_a * mean_b + kLuminanceFloor) /
                (mean_a * mean_a + mean_b * mean_b + kLuminanceFloor);
    structure = (2 * covariance + kContrastFloor) / (variances + kContrastFloor);
  }

  at::Tensor luminance;
  at::Tensor structure;
};

at::Tensor ssim(const at::Tensor& a, const at::Tensor& b) {
  check_size(a, kHalf + 1);
  const Similarity similarity(a, b);
  return (similarity.luminance * similarity.structure).mean({1, 2, 3});
}

/// Computes MS-SSIM (Wang, Simoncelli and Bovik 2003), and treats edges as torchmetrics does.
at::Tensor multiscale_ssim(const at::Tensor& output, const at::Tensor& truth) {
  check_size(output, 16 * kWindow);
  at::Tensor a = output;
  at::Tensor b = truth;
  at::Tensor product = at::ones({a.size(0)}, a.options());
  for (const double weight : {0.0448, 0.2856, 0.3001, 0.2363}) {
    const at::Tensor inner =
        Similarity(a, b).structure.slice(2, kHalf, -kHalf).slice(3, kHalf, -kHalf);
    product *= inner.mean({1, 2, 3}).relu().pow(weight);
    a = at::avg_pool2d(a, 2);
    b = at::avg_pool2d(b, 2);
  }
  return product * ssim(a, b).relu().pow(0.1333);
}

/// Returns the variance of OpenCV's 3 x 3 Laplacian of 8-bit pixels.
at::Tensor sharpness(const at::Tensor& images, const at::Tensor& /*truth*/) {
  check_size(images, 2);
  const at::Tensor laplacian = at::tensor({2, 0, 2, 0, -8, 0, 2, 0, 2}).view({3, 3});
  const at::Tensor edges = filtered((255 * images).clamp(0, 255).round(), laplacian);
  return edges.to(at::kDouble).var({2, 3}, /*unbiased=*/false).mean(1);
}

class ImageScore final : public MeanComparison {
 public:
  using Score = at::Tensor (*)(const at::Tensor& output, const at::Tensor& truth);

  ImageScore(const MetricInfo& info, const nlohmann::json& options, std::string_view call_type,
             Score score)
      : MeanComparison(info, call_type), range_(options), score_(score) {}

  MetricResult compute() override {
    MetricResult result = mean.result();
    result.protocol = range_.protocol();
    return result;
  }

 private:
  void compare(const at::Tensor& output, const at::Tensor& truth) override {
    if (truth.defined()) check_alike(output, truth);
    mean.add(score_(range_.images(output), truth.defined() ? range_.images(truth) : truth));
  }

  PixelRange range_;
  Score score_;
};

}  // namespace

MetricEntries image_metrics() {
  const std::vector<Option> range = PixelRange::options();
  return {{{"ssim", "index", true},
           "structural similarity to the first model's images",
           range,
           maker<ImageScore>("pairwise_y_gt", ssim)},
          {{"msssim", "index", true},
           "SSIM at five scales",
           range,
           maker<ImageScore>("pairwise_y_gt", multiscale_ssim)},
          {{"sharpness", "squared levels", true},
           "variance of the Laplacian of 8-bit pixels",
           range,
           maker<ImageScore>("y", sharpness)}};
}

}  // namespace torchsmash
