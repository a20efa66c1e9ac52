// Classification metrics, which compare class scores with labels.
#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/evaluation/metrics/comparison.h"

namespace torchsmash {
namespace {

using nlohmann::json;

/// Returns the argmax of class scores. An integer output already holds classes.
at::Tensor top_class(const at::Tensor& output) {
  if (!output.is_floating_point()) return output.to(at::kCPU, at::kLong);
  check_class_scores(output);
  return output.argmax(-1).cpu();
}

/// Returns a class, or `kIgnoredLabel`, for each position. Float labels stand for their argmax.
at::Tensor labels_for(const at::Tensor& output, const at::Tensor& truth) {
  const bool has_scores = output.is_floating_point();
  if (has_scores) check_class_scores(output);
  if (truth.is_floating_point() && (!has_scores || truth.sizes() != output.sizes()))
    fail("it needs integer labels, or floats in the output's shape {}, not {}",
         output.sizes().vec(), truth.sizes().vec());
  at::Tensor labels = top_class(truth);
  if (truth.is_floating_point() && truth.eq(truth.amax(-1, true)).sum(-1).gt(1).any().item<bool>())
    fail("a label of floats has no single best class; each position needs exactly one");
  if (labels.sizes() != output.sizes().slice(0, output.dim() - has_scores))
    fail("labels of shape {} do not fit an output of shape {}", labels.sizes().vec(),
         output.sizes().vec());
  const int64_t classes = has_scores ? output.size(-1) : INT64_MAX;
  const at::Tensor outside =
      labels.masked_select(labels.ne(kIgnoredLabel) & (labels.lt(0) | labels.ge(classes)));
  if (outside.numel() > 0) {
    fail("the label {} is outside the model's {}classes", outside[0].item<int64_t>(),
         has_scores ? fmt::format("{} ", classes) : "");
  }
  return labels;
}

/// Averages a score over the positions that have labels.
class LabelMean : public MeanComparison {
 public:
  using MeanComparison::MeanComparison;

  bool scores_classes() const override { return true; }

  at::Tensor summarize(const at::Tensor& reference, int64_t /*batches*/) override {
    return top_class(reference);
  }

  MetricResult compute() override {
    MetricResult result = mean.result();
    result.protocol["scored"] = std::llround(mean.weight());
    return result;
  }

 protected:
  void add(const at::Tensor& values, const at::Tensor& labels) {
    const at::Tensor ignored = labels.eq(kIgnoredLabel);
    mean.add(values.masked_fill(ignored, 0), ignored.logical_not());
  }
};

class Accuracy final : public LabelMean {
 public:
  Accuracy(const MetricInfo& info, const json& options, std::string_view call_type)
      : LabelMean(info, call_type), k_(options.value("k", int64_t{1})) {}

  MetricResult compute() override {
    MetricResult result = LabelMean::compute();
    result.protocol["k"] = k_;
    return result;
  }

 private:
  void compare(const at::Tensor& output, const at::Tensor& truth) override {
    const at::Tensor labels = labels_for(output, truth);
    if (k_ == 1) return add(top_class(output).eq(labels), labels);
    if (!output.is_floating_point() || k_ > output.size(-1))
      fail("k={} needs scores of at least as many classes", k_);
    add(std::get<1>(output.topk(k_)).cpu().eq(labels.unsqueeze(-1)).any(-1), labels);
  }

  int64_t k_;
};

class Perplexity final : public LabelMean {
 public:
  Perplexity(const MetricInfo& info, const json& /*options*/) : LabelMean(info, "y_gt") {}

  MetricResult compute() override {
    MetricResult result = LabelMean::compute();
    result.value = std::exp(result.value);
    if (result.standard_error) *result.standard_error *= result.value;
    return result;
  }

 private:
  void compare(const at::Tensor& output, const at::Tensor& truth) override {
    const ClassScores scores(output);
    const at::Tensor labels = labels_for(output, truth);
    const at::Tensor column = labels.clamp_min(0).reshape({-1, 1});
    const auto losses = [&](const at::Tensor& rows, int64_t first) {
      return -rows.gather(1, column.narrow(0, first, rows.size(0))).squeeze(1);
    };
    add(scores.map(losses), labels);
  }
};

/// Divides a class's true positives by a weighted mean of its predicted and actual counts. Giving
/// the predicted count a weight of 1, 0 or 0.5 yields precision, recall or F1.
class FScore final : public Comparison {
 public:
  bool scores_classes() const override { return true; }

  FScore(const MetricInfo& info, const json& options, double share_of_predicted)
      : Comparison(info, "y_gt"),
        average_(options.at("average").get<std::string>()),
        share_of_predicted_(share_of_predicted) {}

  at::Tensor summarize(const at::Tensor& reference, int64_t /*batches*/) override {
    return top_class(reference);
  }

  void reset() override { pairs_.clear(); }
  std::vector<at::Tensor> state() const override { return pairs_; }
  void merge(const std::vector<at::Tensor>& other) override {
    pairs_.insert(pairs_.end(), other.begin(), other.end());
  }

  MetricResult compute() override {
    constexpr int64_t kParts = 100;
    const at::Tensor pairs = at::cat(pairs_);
    if (pairs.numel() == 0) fail("every label is ignored");
    if (average_ == "binary" && pairs.max().item<int64_t>() > 1)
      fail("average=binary needs the classes 0 and 1 alone");
    // Renumbers the classes in use from 0, except in the binary case, where the ids matter.
    const at::Tensor dense =
        average_ == "binary" ? pairs : std::get<1>(at::_unique(pairs, true, true));
    MetricResult result = jackknife(pairs.size(0), kParts, [&](const at::Tensor& kept) {
      return score(dense.index_select(0, kept));
    });
    result.protocol = {{"average", average_}, {"scored", pairs.size(0)}};
    return result;
  }

 private:
  void compare(const at::Tensor& output, const at::Tensor& truth) override {
    const at::Tensor labels = labels_for(output, truth).flatten();
    const at::Tensor pairs = at::stack({top_class(output).flatten(), labels}, 1);
    pairs_.push_back(pairs.index({labels.ne(kIgnoredLabel)}));
  }

  double score(const at::Tensor& pairs) const {
    const at::Tensor predicted = pairs.select(1, 0);
    const at::Tensor labels = pairs.select(1, 1);
    const int64_t classes = std::max<int64_t>(2, pairs.max().item<int64_t>() + 1);
    const auto count = [&](const at::Tensor& ids) {
      return ids.bincount({}, classes).to(at::kDouble);
    };
    const at::Tensor hits = count(labels.masked_select(labels.eq(predicted)));
    const at::Tensor truths = count(labels);
    const at::Tensor predictions = count(predicted);
    if (average_ == "micro") return (hits.sum() / truths.sum()).item<double>();
    const at::Tensor each =
        (hits / at::lerp(truths, predictions, share_of_predicted_)).nan_to_num(0);
    if (average_ == "binary") return each[1].item<double>();
    const at::Tensor weights = average_ == "weighted" ? truths : (truths + predictions).gt(0);
    return ((each * weights).sum() / weights.sum()).item<double>();
  }

  std::string average_;
  double share_of_predicted_;
  std::vector<at::Tensor> pairs_;  ///< Each [positions, 2]: the prediction and the label.
};

}  // namespace

MetricEntries class_metrics() {
  const Option average{
      "average", "macro", "how the classes are combined", {"macro", "micro", "weighted", "binary"}};
  return {{{"accuracy", "fraction", true},
           "top-k accuracy against the labels",
           {{"k", 1, "classes that count as a hit", {}, 1, INT64_MAX}},
           maker<Accuracy>("y_gt")},
          {{"precision", "fraction", true},
           "share of a class's predictions that are right",
           {average},
           maker<FScore>(1.0)},
          {{"recall", "fraction", true},
           "share of a class's samples that are found",
           {average},
           maker<FScore>(0.0)},
          {{"f1", "fraction", true},
           "harmonic mean of precision and recall",
           {average},
           maker<FScore>(0.5)},
          {{"perplexity", "per token"},
           "exp of the mean negative log-likelihood of the labels",
           {},
           maker<Perplexity>()},
          {{"top1_agreement", "fraction", true},
           "share of top-1 predictions that match the first model's",
           {},
           maker<Accuracy>("pairwise_y_gt")}};
}

}  // namespace torchsmash
