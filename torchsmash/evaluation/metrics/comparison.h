// Base classes and helpers that the quality metrics share.
#pragma once

#include "torchsmash/evaluation/metric_table.h"
#include "torchsmash/evaluation/running_mean.h"

namespace torchsmash {

/// A metric that sorts its arguments into output and ground truth, whatever the call type. The
/// ground truth is the labels, the reference's output, or else the input.
class Comparison : public StatefulMetric {
 public:
  Comparison(const MetricInfo& info, std::string_view call_type)
      : StatefulMetric(info, call_type), needs_truth_(call_type != "y") {}

  void update(const at::Tensor& first, const at::Tensor& second) final;

  /// If true, the metric receives scores with the classes along the last axis.
  virtual bool scores_classes() const { return false; }

 private:
  virtual void compare(const at::Tensor& output, const at::Tensor& truth) = 0;

  bool needs_truth_;
};

/// A comparison whose state is a running mean.
class MeanComparison : public Comparison {
 public:
  using Comparison::Comparison;

  void reset() override { mean = {}; }
  MetricResult compute() override { return mean.result(); }
  std::vector<at::Tensor> state() const override { return {mean.state()}; }
  void merge(const std::vector<at::Tensor>& other) override { mean.merge(other[0]); }

 protected:
  RunningMean mean;
};

/// Throws unless the two tensors have the same shape and are finite.
void check_alike(const at::Tensor& output, const at::Tensor& truth);

/// Wraps a tensor that has logits or probabilities along its last axis.
class ClassScores {
 public:
  explicit ClassScores(const at::Tensor& scores);

  int64_t classes() const { return rows_.size(1); }

  /// Calls `compute` on chunks of positions, with their float32 log-probabilities and the index of
  /// the first position. Concatenates what it returns for each position.
  at::Tensor map(const std::function<at::Tensor(const at::Tensor&, int64_t)>& compute) const;

  /// Returns the log-probabilities of `count` positions, starting at `first`.
  at::Tensor log_probabilities(int64_t first, int64_t count) const;

 private:
  at::Tensor rows_;
  std::vector<int64_t> positions_;
  at::Tensor are_probabilities_;
};

/// Throws unless `scores` has two or more floats along its last axis, with a finite maximum.
void check_class_scores(const at::Tensor& scores);

/// The data range of images, which is the pair of values for black and white.
class PixelRange {
 public:
  static std::vector<Option> options();
  explicit PixelRange(const nlohmann::json& options);

  /// Rescales to float32, from 0 for black to 1 for white.
  at::Tensor scaled(const at::Tensor& values) const;

  /// Rescales as `scaled` does, and throws unless the shape is [samples, channels, height, width].
  at::Tensor images(const at::Tensor& values) const;

  nlohmann::json protocol() const;

 private:
  double min_;
  double max_;
};

}  // namespace torchsmash
