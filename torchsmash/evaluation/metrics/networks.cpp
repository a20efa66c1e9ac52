// Image metrics that run an exported network, which takes RGB in [0, 1] at any resolution.
#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/evaluation/metrics/comparison.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/inference.h"

namespace torchsmash {
namespace {

using nlohmann::json;

class Network {
 public:
  Network(const MetricInfo& info, const json& options)
      : range_(options), model_(load(info, options)) {}

  /// Returns one float64 row for each image, or for each pair of images.
  at::Tensor on_images(const std::vector<at::Tensor>& arguments) const {
    std::vector<at::Tensor> inputs;
    for (const at::Tensor& argument : arguments) {
      const at::Tensor images = range_.images(argument).clamp(0, 1).cpu();
      if (images.size(1) != 1 && images.size(1) != 3)
        fail("it needs 1 or 3 channels, not {}", images.size(1));
      inputs.push_back(images.expand({-1, 3, -1, -1}).contiguous());
    }
    return rows(model_, inputs);
  }

  at::Tensor on_text(const at::Tensor& ids) const {
    if (ids.is_floating_point() || ids.dim() != 2)
      fail("it needs prompts as token ids [samples, tokens], not {} of shape {}",
           c10::toString(ids.scalar_type()), ids.sizes().vec());
    Model encoder = model_.backend().other_method("encode_text");
    encoder.set_name(model_.name());
    return rows(encoder, {ids.cpu()});
  }

  MetricResult described(MetricResult result) const {
    result.protocol.update(range_.protocol());
    result.protocol["network"] = model_.name();
    return result;
  }

 private:
  static Model load(const MetricInfo& info, const json& options) {
    const auto path = options.at("network").get<std::string>();
    if (path.empty())
      fail(
          "{0} needs a .pt2 or TorchScript file, as in {0}:network=FILE; python -m "
          "torchsmash_tools.export "
          "makes one",
          info.name);
    const std::optional<Model> program = open_program(path);
    return program ? *program : Model::from_program(path);  // It says what the file is instead.
  }

  static at::Tensor rows(const Model& model, const std::vector<at::Tensor>& inputs) {
    const at::Tensor output = select_output(model, InferenceScope(model).run(inputs));
    const int64_t samples = inputs[0].size(0);
    if (output.numel() == 0 || (output.dim() == 0 ? 1 : output.size(0)) != samples)
      fail("{} returns shape {} for {} samples", model.name(), output.sizes().vec(), samples);
    if (!output.isfinite().all().item<bool>()) fail("{} returns NaN or infinity", model.name());
    return output.reshape({samples, -1}).to(at::kDouble);
  }

  PixelRange range_;
  Model model_;
};

at::Tensor unit_rows(const at::Tensor& rows) {
  return rows / rows.norm(2, 1, true).clamp_min(1e-30);
}

/// Returns a matrix R with as few rows as possible, whose R^T R is the samples' covariance.
at::Tensor covariance_root(const at::Tensor& samples) {
  const at::Tensor centred = (samples - samples.mean(0)) / std::sqrt(samples.size(0) - 1);
  return samples.size(0) <= samples.size(1) ? centred : std::get<1>(at::linalg_qr(centred, "r"));
}

/// Computes FID (Heusel et al. 2017). The trace of the square root of the covariances' product is a
/// sum of singular values, which stays exact with fewer samples than features.
double frechet_distance(const at::Tensor& a, const at::Tensor& b) {
  const at::Tensor root_a = covariance_root(a);
  const at::Tensor root_b = covariance_root(b);
  const at::Tensor distance = (a.mean(0) - b.mean(0)).square().sum() + root_a.square().sum() +
                              root_b.square().sum() -
                              2 * at::linalg_svdvals(root_a.mm(root_b.t())).sum();
  return std::max(0.0, distance.item<double>());
}

/// Computes CMMD (Jayasumana et al. 2024): 1000 times the biased squared MMD of unit vectors.
double mean_discrepancy(const at::Tensor& a, const at::Tensor& b) {
  const auto mean_kernel = [](const at::Tensor& x, const at::Tensor& y) {
    constexpr double kSigma = 10;
    const at::Tensor columns = unit_rows(y).t();
    double sum = 0;
    for (const at::Tensor& rows : unit_rows(x).split(256))
      sum += ((rows.mm(columns) - 1) / (kSigma * kSigma)).exp().sum().item<double>();
    return sum / static_cast<double>(x.size(0) * y.size(0));
  };
  return std::max(0.0, 1000 * (mean_kernel(a, a) + mean_kernel(b, b) - 2 * mean_kernel(a, b)));
}

/// A distance between two sets of features.
class SetDistance final : public Comparison {
 public:
  using Distance = double (*)(const at::Tensor&, const at::Tensor&);

  SetDistance(const MetricInfo& info, const json& options, Distance distance)
      : Comparison(info, "gt_y"), network_(info, options), distance_(distance) {}

  void reset() override {
    own_.clear();
    real_.clear();
  }
  std::vector<at::Tensor> state() const override {
    if (own_.empty()) return {};
    return {at::cat(own_), at::cat(real_)};
  }
  void merge(const std::vector<at::Tensor>& other) override {
    if (other.empty()) return;
    own_.push_back(other[0]);
    real_.push_back(other[1]);
  }

  at::Tensor summarize(const at::Tensor& reference, int64_t /*batches*/) override {
    return network_.on_images({reference});
  }

  MetricResult compute() override {
    constexpr int64_t kParts = 8;
    const at::Tensor own = at::cat(own_);
    const at::Tensor real = at::cat(real_);
    if (own.size(0) < 2) fail("it needs at least 2 images");
    MetricResult result = jackknife(own.size(0), kParts, [&](const at::Tensor& kept) {
      return distance_(own.index_select(0, kept), real.index_select(0, kept));
    });
    result.protocol = {{"scored", own.size(0)}, {"features", own.size(1)}};
    return network_.described(result);
  }

 private:
  void compare(const at::Tensor& output, const at::Tensor& truth) override {
    own_.push_back(network_.on_images({output}));
    real_.push_back(is_pairwise() ? truth.cpu() : network_.on_images({truth}));
    if (own_.back().size(0) != real_.back().size(0))
      fail("{} images are compared with {}", own_.back().size(0), real_.back().size(0));
  }

  Network network_;
  Distance distance_;
  std::vector<at::Tensor> own_;
  std::vector<at::Tensor> real_;
};

/// CLIPScore (Hessel et al. 2021), on torchmetrics' scale. In pairwise mode, the reference's images
/// take the place of the prompts.
class ClipScore final : public MeanComparison {
 public:
  ClipScore(const MetricInfo& info, const json& options)
      : MeanComparison(info, "y_x"), network_(info, options) {}

  at::Tensor summarize(const at::Tensor& reference, int64_t /*batches*/) override {
    return network_.on_images({reference});
  }

  MetricResult compute() override {
    MetricResult result = mean.result();
    result.value = std::max(0.0, result.value);
    return network_.described(result);
  }

 private:
  void compare(const at::Tensor& output, const at::Tensor& truth) override {
    const at::Tensor images = network_.on_images({output});
    const at::Tensor prompts = is_pairwise() ? truth.cpu() : network_.on_text(truth);
    check_alike(images, prompts);
    mean.add(100 * (unit_rows(images) * unit_rows(prompts)).sum(1));
  }

  Network network_;
};

/// A metric whose network returns the score itself, for one image or for a pair.
class NetworkScore final : public MeanComparison {
 public:
  NetworkScore(const MetricInfo& info, const json& options, std::string_view call_type)
      : MeanComparison(info, call_type), network_(info, options) {}

  MetricResult compute() override { return network_.described(mean.result()); }

 private:
  void compare(const at::Tensor& output, const at::Tensor& truth) override {
    if (truth.defined()) check_alike(output, truth);
    const at::Tensor scores =
        truth.defined() ? network_.on_images({output, truth}) : network_.on_images({output});
    if (scores.size(1) != 1)
      fail("the network must return one score for each image, not {}", scores.size(1));
    mean.add(scores);
  }

  Network network_;
};

}  // namespace

MetricEntries network_metrics() {
  std::vector<Option> options = PixelRange::options();
  options.insert(options.begin(), {"network", "", "a .pt2 or TorchScript file"});
  return {{{"fid", "distance"},
           "Fréchet distance between the features of outputs and of real images",
           options,
           maker<SetDistance>(frechet_distance)},
          {{"cmmd", "distance"},
           "maximum mean discrepancy between the features of outputs and of real images",
           options,
           maker<SetDistance>(mean_discrepancy)},
          {{"clip_score", "100 x cosine", true},
           "how well images fit their prompts",
           options,
           maker<ClipScore>()},
          {{"lpips", "distance"},
           "learned perceptual distance from the first model's images",
           options,
           maker<NetworkScore>("pairwise_y_gt")},
          {{"arniqa", "score", true},
           "quality with no reference, by ARNIQA or any such scorer",
           options,
           maker<NetworkScore>("y")}};
}

}  // namespace torchsmash
