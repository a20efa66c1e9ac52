#pragma once

#include "torchsmash/evaluation/metric.h"

namespace torchsmash {

/// Accumulates the sum of values divided by the sum of their weights, and its standard error.
///
/// The values within a sample, such as a window's tokens, are correlated. The error is therefore
/// the larger of two estimates: one treats samples as independent, and the other single values.
class RunningMean {
 public:
  /// The samples lie along the first axis. Undefined weights count as ones.
  void add(const at::Tensor& values, const at::Tensor& weights = {});

  double weight() const { return samples_.b; }

  /// Throws if the total weight is zero.
  MetricResult result() const;

  /// Returns all running sums, which `merge` adds to those of another instance.
  at::Tensor state() const;
  void merge(const at::Tensor& other);

 private:
  struct Sums {
    void add(const at::Tensor& numerators, const at::Tensor& denominators);
    std::optional<double> standard_error() const;

    double count = 0;
    double a = 0;
    double b = 0;
    double aa = 0;
    double ab = 0;
    double bb = 0;

    static constexpr std::array kAll = {&Sums::count, &Sums::a,  &Sums::b,
                                        &Sums::aa,    &Sums::ab, &Sums::bb};
  };

  Sums samples_;
  Sums values_;
};

/// Returns the mean of independent measurements, with its standard error.
MetricResult mean_of(const std::vector<double>& values);

/// Computes a statistic of all samples, and its standard error by a block jackknife. Each of the
/// `parts` is a run of neighbouring samples, which may be correlated. `statistic` receives the
/// indices of the samples that are kept.
MetricResult jackknife(int64_t samples, int64_t parts,
                       const std::function<double(const at::Tensor&)>& statistic);

}  // namespace torchsmash
