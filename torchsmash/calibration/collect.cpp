#include <map>

#include <set>

#include "torchsmash/base/fail.h"
#include "torchsmash/calibration/statistics.h"
#include "torchsmash/calibration/threshold_search.h"
#include "torchsmash/model/fingerprint.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/padding.h"
#include "torchsmash/model/selection.h"

namespace torchsmash {
namespace {

/// One statistic of one layer.
class Tally {
 public:
  Tally(std::string layer, const CollectOptions& options)
      : layer_(std::move(layer)),
        options_(options),
        search_(options.target_sparsity, options.per_channel) {}

  void add(const at::Tensor& input) {
    at::Tensor x = input.to(at::kCPU, at::kFloat).reshape({-1, input.size(-1)});
    if (!options_.per_channel) x = x.reshape({-1, 1});
    set_channels(x.size(1));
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

  /// Returns whether another pass over the data is needed. If not, the tallies of all processes
  /// have been merged.
  bool end_pass(const Collectives& collectives) {
    if (options_.statistic == Statistic::kThreshold && search_.end_pass(collectives)) return true;
    const auto whole = [&](const at::Tensor& own) { return own.expand({channels_}).clone(); };
    set_channels(collectives.max(channels_));
    is_broken_ = collectives.any(is_broken_);
    counts_ = collectives.sum(whole(counts_)).cpu();
    total_ = (options_.statistic == Statistic::kMax ? collectives.max(whole(total_))
                                                    : collectives.sum(whole(total_)))
                 .cpu();
    return false;
  }

  bool is_empty() const { return !counts_.any().item<bool>(); }
  bool is_broken() const { return is_broken_; }

  std::vector<float> values() const {
    const at::Tensor result = options_.statistic == Statistic::kThreshold ? search_.result()
                              : options_.statistic == Statistic::kMax
                                  ? total_.to(at::kFloat)
                                  : (total_ / counts_.clamp_min(1)).to(at::kFloat);
    return {result.data_ptr<float>(), result.data_ptr<float>() + result.numel()};
  }

 private:
  void set_channels(int64_t channels) {
    if (std::exchange(channels_, channels) != channels && !is_empty())
      fail("'{}' gets inputs of different widths, so it has no values per channel; exclude it",
           layer_);
  }

  std::string layer_;
  const CollectOptions& options_;
  ThresholdSearch search_;
  at::Tensor total_ = at::zeros({1}, at::kDouble);
  at::Tensor counts_ = at::zeros({1}, at::kLong);  ///< The number of finite values.
  int64_t channels_ = 0;
  bool is_broken_ = false;
};

/// The batches of one process may reach layers that those of another do not.
std::vector<std::string> layers_of_all(const std::vector<std::string>& own,
                                       const Collectives& collectives) {
  if (collectives.is_alone()) return own;
  std::vector<std::string> all;
  std::set<std::string> known;
  for (const std::string& list : collectives.gather(nlohmann::json(own).dump())) {
    for (const std::string& layer : nlohmann::json::parse(list).get<std::vector<std::string>>()) {
      if (known.insert(layer).second) all.push_back(layer);
    }
  }
  return all;
}

}  // namespace

Statistics collect(const Model& model, const DataModule& data, const CollectOptions& options,
                   const ProgressCallback& progress) {
  const DataModule batches = data.for_calibration();
  if (batches.empty()) fail("the data has no batches");
  if (!(options.target_sparsity >= 0 && options.target_sparsity <= 1))
    fail("the target sparsity must be 0 to 1, not {}", options.target_sparsity);
  Statistics result{.per_channel = options.per_channel, .warnings = model.warnings()};
  const Collectives collectives(options.processes);
  if (!collectives.is_alone()) {
    const nlohmann::json settings = {options.statistic, options.target_sparsity,
                                     options.per_channel, targets_json(options.target_modules)};
    collectives.check_same(fingerprint_of(model, batches, settings.dump()),
                           "another model, data or options");
  }
  std::map<std::string, Tally> tallies;
  std::vector<std::string> layers;  // In the order in which they first ran.
  bool is_first_pass = true;
  Padding padding;
  const auto add = [&](const std::string& layer, at::Tensor input) {
    const at::Tensor is_real = padding.flags_for(input.sizes().slice(0, input.dim() - 1));
    if (is_real.defined()) input = input.index({is_real});
    if (input.numel() == 0) return;
    if (is_first_pass && tallies.try_emplace(layer, layer, options).second) layers.push_back(layer);
    if (tallies.contains(layer)) tallies.at(layer).add(input);
  };
  const InputObserver observer(model, add, options.target_modules);
  for (bool needs_pass = true; std::exchange(needs_pass, false); is_first_pass = false) {
    // Each pass starts from the same state, so that it sees the same values.
    const InferenceScope scope(observer.model());
    const auto run = [&](int64_t i) {
      const Batch batch = batches.batch(i);
      padding = Padding(model, batch);
      scope.run(batch.inputs);
    };
    collectives.for_own_batches(batches.size(), run, "Collecting", progress);
    layers = layers_of_all(layers, collectives);
    for (const std::string& layer : layers)
      needs_pass = tallies.try_emplace(layer, layer, options).first->second.end_pass(collectives);
  }
  if (tallies.empty()) fail("the data reaches no linear or convolution layer among those chosen");
  for (const std::string& layer : layers) {
    const Tally& tally = tallies.at(layer);
    if (!tally.is_empty()) result.entries.push_back({layer, tally.values()});
    if (tally.is_broken())
      result.warnings.push_back(fmt::format("'{}' gets NaN or infinity, which is left out", layer));
  }
  if (result.entries.empty()) fail("the layers get nothing but NaN and infinity from the data");
  return result;
}

}  // namespace torchsmash
