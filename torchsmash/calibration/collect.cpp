#include <map>

#include "torchsmash/calibration/statistics.h"
#include "torchsmash/calibration/threshold_search.h"
#include "torchsmash/fail.h"
#include "torchsmash/model/inference.h"

namespace torchsmash {
namespace {

/// One statistic of one layer.
class Tally {
 public:
  explicit Tally(const CollectOptions& options)
      : options_(options), search_(options.target_sparsity, options.per_channel) {}

  void add(const std::string& layer, const at::Tensor& input) {
    at::Tensor x = input.to(at::kCPU, at::kFloat).reshape({-1, input.size(-1)});
    if (options_.per_channel && std::exchange(channels_, x.size(1)) != x.size(1) && !is_empty())
      fail("'{}' gets inputs of different widths, so it has no values per channel; exclude it",
           layer);
    if (!options_.per_channel) x = x.reshape({-1, 1});
    const bool is_finite = std::isfinite(x.sum().item<float>()) || x.isfinite().all().item<bool>();
    is_broken_ = is_broken_ || !is_finite;
    counts_ = is_finite ? counts_ + x.size(0) : counts_ + x.isfinite().sum(0);
    if (options_.statistic == Statistic::kThreshold) {
      search_.add(x);
    } else if (options_.statistic == Statistic::kMax) {
      total_ = at::maximum(total_,
                           (is_finite ? x : x.nan_to_num(0, 0, 0)).abs().amax(0).to(at::kDouble));
    } else {
      total_ = total_ + x.eq(0).sum(0);
    }
  }

  /// Returns whether the data is needed again.
  bool end_pass() { return options_.statistic == Statistic::kThreshold && search_.end_pass(); }

  bool is_empty() const { return !counts_.any().item<bool>(); }
  bool is_broken() const { return is_broken_; }

  std::vector<float> values() const {
    const at::Tensor result = options_.statistic == Statistic::kThreshold ? search_.result()
                              : options_.statistic == Statistic::kMax
                                  ? total_.to(at::kFloat)
                                  : (total_ / counts_.clamp_min(1)).to(at::kFloat);
    return {result.const_data_ptr<float>(), result.const_data_ptr<float>() + result.numel()};
  }

 private:
  const CollectOptions& options_;
  ThresholdSearch search_;
  at::Tensor total_ = at::zeros({1}, at::kDouble);
  at::Tensor counts_ = at::zeros({1}, at::kLong);  ///< Of the finite values.
  int64_t channels_ = 0;
  bool is_broken_ = false;
};

}  // namespace

Statistics collect(const Model& model, const DataModule& data, const CollectOptions& options,
                   const ProgressCallback& progress) {
  const DataModule batches = data.for_calibration();
  if (batches.empty()) fail("the data has no batches");
  if (!(options.target_sparsity >= 0 && options.target_sparsity <= 1))
    fail("the target sparsity must be 0 to 1, not {}", options.target_sparsity);
  Statistics result{.per_channel = options.per_channel, .warnings = model.warnings()};
  std::map<std::string, Tally> tallies;
  bool is_first_pass = true;
  const auto add = [&](const std::string& layer, const at::Tensor& input) {
    if (input.numel() == 0) return;
    if (is_first_pass && tallies.try_emplace(layer, options).second)
      result.entries.push_back({layer});
    if (tallies.contains(layer)) tallies.at(layer).add(layer, input);
  };
  const InputObserver observer(model, add, options.target_modules);
  for (bool needs_pass = true; std::exchange(needs_pass, false); is_first_pass = false) {
    // Each pass starts from the same state, so that it sees the same values.
    const InferenceScope scope(observer.model());
    for (int64_t batch = 0; batch < batches.size(); ++batch) {
      scope.run(batches.batch(batch).inputs);
      if (progress) progress({"Collecting", batch + 1, batches.size()});
    }
    for (auto& [layer, tally] : tallies) needs_pass = tally.end_pass();
  }
  if (tallies.empty()) fail("the data reaches no linear or convolution layer among those chosen");
  for (Statistics::Entry& entry : result.entries) {
    entry.values = tallies.at(entry.layer).values();
    if (tallies.at(entry.layer).is_broken())
      result.warnings.push_back(
          fmt::format("'{}' gets NaN or infinity, which is left out", entry.layer));
  }
  std::erase_if(result.entries,
                [&](const auto& entry) { return tallies.at(entry.layer).is_empty(); });
  if (result.entries.empty()) fail("the layers get nothing but NaN and infinity from the data");
  return result;
}

}  // namespace torchsmash
