#include "torchsmash/passes/self_check/back_off.h"

#include <algorithm>
#include <cmath>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/config/recipe.h"
#include "torchsmash/distributed/collectives.h"
#include "torchsmash/pipeline/compress_weights.h"
#include "torchsmash/pipeline/safeguards.h"

namespace torchsmash {
namespace {

constexpr int kMaxRounds = 6;
constexpr int kMaxSplits = 32;
constexpr const char* kSearching = "Finding the layers at fault";

/// A finite stand-in for the loss of a broken output, so that it can be ranked.
constexpr double kRuined = 1e9;

/// Adjacent layers, and the loss that they cause when they alone are compressed.
struct Group {
  std::vector<size_t> layers;
  double loss = 0;
};

const char* reason_for(Precision precision) {
  return precision == Precision::kEightBits ? "8 bits, as fewer lost too much"
         : precision == Precision::kExact
             ? "not compressed, as rounding it lost too much"
             : "8 bits and float activations, as int8 ones lost too much";
}

/// Raises the precision of sensitive layers. All losses are fractions of the bound.
class BackOff {
 public:
  BackOff(const Model& model, PendingModel blank, const SmashConfig& config,
          const OutputCheck& check, const ProgressCallback& progress)
      : model_(model),
        blank_(std::move(blank)),
        config_(config),
        check_(check),
        progress_(progress),
        collectives_(config.processes()),
        // Fresh inputs may lose more than those that were measured, the more so if those are few.
        accepted_(
            std::min(0.85, 1 / (1 + 2 / std::sqrt(std::max<int64_t>(1, check.positions()))))) {}

  PendingModel run() {
    if (check_.has_too_few_integers() && !config_.data().empty()) {
      for (Layer& layer : blank_.layers) {
        if (layer.safeguard.precision != Precision::kDefault) continue;
        layer.safeguard.precision = Precision::kEightBits;
        append(layer.safeguard.reason,
               "8 bits, as too few integer outputs can be checked for fewer");
      }
    }
    std::optional<PendingModel> best;
    double best_loss = INFINITY;
    for (int round = 1;; ++round) {
      PendingModel pending = compress_weights(
          model_, blank_, config_, config_.data().for_calibration(), Purpose::kResult, progress_);
      pending.report.quality = check_.measure(model_, pending);
      const double loss = agreed(*pending.report.quality);
      if (loss <= accepted_) return pending;
      const bool goes_on = round < kMaxRounds && (widen_static_layers() || back_off(pending, loss));
      if (loss < best_loss) {
        best_loss = loss;
        best = std::move(pending);
      }
      if (!goes_on) break;
    }
    if (best_loss > 1) {
      fail_budget(
          "the default cannot compress {} within its bound: at best, {}; name an algorithm, such "
          "as rtn:bits=8, to accept a larger loss",
          model_.name(), loss_text(*best->report.quality));
    }
    return *std::move(best);
  }

 private:
  /// All processes must decide alike, although their CPUs may round differently.
  double agreed(const QualityCheck& quality) const {
    const double own = std::min(quality.share_of_bound(), kRuined);
    return collectives_.max(at::scalar_tensor(own, at::kDouble)).item<double>();
  }

  /// A quarter of the batches is enough to rank layers.
  double loss_of(const PendingModel& pending, const std::vector<size_t>& layers) const {
    Replacements some(pending.layers);
    for (const size_t i : layers) some.packed[i] = pending.packed[i];
    return agreed(check_.measure(model_, some, (check_.batches() + 3) / 4));
  }

  /// Splits the group that loses most, again and again, so that the layers at fault end up alone.
  /// Each split costs two passes of the model, so it ends once no group of several loses much.
  std::vector<Group> groups_of(const PendingModel& pending) const {
    std::vector<Group> groups(1);
    for (size_t i = 0; i < pending.layers.size(); ++i) {
      if (pending.packed[i] != nullptr) groups[0].layers.push_back(i);
    }
    if (groups[0].layers.size() == 1) groups[0].loss = loss_of(pending, groups[0].layers);
    const int64_t splits = std::min<int64_t>(kMaxSplits, std::ssize(groups[0].layers) - 1);
    for (int64_t done = 1; done <= splits; ++done) {
      Group& worst = *std::ranges::max_element(
          groups, {}, [](const Group& group) { return group.layers.size() > 1 ? group.loss : -1; });
      if (done > 1 && worst.loss < accepted_ / 4) break;
      Group later{{worst.layers.begin() + std::ssize(worst.layers) / 2, worst.layers.end()}};
      worst.layers.resize(worst.layers.size() - later.layers.size());
      worst.loss = loss_of(pending, worst.layers);
      later.loss = loss_of(pending, later.layers);
      groups.push_back(std::move(later));
      if (progress_) progress_({kSearching, done - 1, splits});
    }
    if (progress_ && splits > 0) progress_({kSearching, splits, splits});
    return groups;
  }

  /// Returns the lowest precision that removes most of the group's loss, and the loss that remains.
  std::pair<Precision, double> remedy_for(const Group& group) const {
    for (const Precision precision : {Precision::kEightBits, Precision::kFloatActivations}) {
      PendingModel trial = blank_;
      for (Layer& layer : trial.layers) layer.safeguard.precision = Precision::kExact;
      for (const size_t i : group.layers)
        trial.layers[i].safeguard.precision =
            std::max(precision, blank_.layers[i].safeguard.precision);
      const double loss =
          loss_of(compress_weights(model_, std::move(trial), config_, {}, Purpose::kTrial, nullptr),
                  group.layers);
      if (loss < std::min(group.loss / 2, accepted_ / 2)) return {precision, loss};
    }
    return {Precision::kExact, 0};
  }

  static bool is_static(const Safeguard& safeguard, int bits) {
    return safeguard.precision == Precision::kDefault && safeguard.static_bits == bits;
  }

  /// Gives all static layers of 6 bits a seventh, which keeps most of their speed, and the layers
  /// beside them 8 bits. False if there are none.
  bool widen_static_layers() {
    if (std::ranges::none_of(blank_.layers,
                             [](const Layer& layer) { return is_static(layer.safeguard, 6); }))
      return false;
    for (Layer& layer : blank_.layers) {
      if (is_static(layer.safeguard, 6)) {
        layer.safeguard.static_bits = 7;
        append(layer.safeguard.reason, "more bits, as the model lost too much with 6");
      } else {
        raise(layer.safeguard, Precision::kEightBits);
      }
    }
    return true;
  }

  /// False if no layer of the group has 7 bits. An eighth halves a layer's speed without VNNI.
  bool add_eighth_bit(const Group& group) {
    bool has_changed = false;
    for (const size_t i : group.layers) {
      if (!is_static(blank_.layers[i].safeguard, 7)) continue;
      blank_.layers[i].safeguard.static_bits = 8;
      has_changed = true;
    }
    return has_changed;
  }

  bool has_static_layers() const {
    return std::ranges::any_of(blank_.layers,
                               [](const Layer& one) { return one.safeguard.static_bits > 0; });
  }

  /// Whether one more bit for all layers costs less than 8 bits for the first `groups`, which lose
  /// `excess` together. That is so if those hold a third of the weights, or half of the layers.
  bool is_spread(const std::vector<Group>& groups, double excess) const {
    double cost = 0;
    double layers = 0;
    for (const Group& group : groups) {
      const double is_raised = excess > 0 ? 1 : 0;
      cost += (is_raised - 1.0 / 3) * static_cast<double>(cost_of(group));
      layers += (is_raised - 1.0 / 2) * static_cast<double>(group.layers.size());
      excess -= group.loss;
    }
    return cost > 0 || layers > 0;
  }

  /// Gives all rotated layers one more bit, with which they keep their speed. False if none can
  /// take it.
  bool widen_rotated_layers() {
    bool has_changed = false;
    for (Layer& layer : blank_.layers) {
      Safeguard& safeguard = layer.safeguard;
      if (safeguard.precision != Precision::kDefault || safeguard.rotated_bits > 0) continue;
      safeguard.rotated_bits = kCalibratedBits + 1;
      append(safeguard.reason, "one more bit, as the model lost too much in many layers");
      has_changed = true;
    }
    return has_changed;
  }

  /// Returns what more precision costs, in proportion. For a static convolution that is time and
  /// hardly any bytes, and a CNN's layers take similar times although their sizes differ widely.
  int64_t cost_of(const Group& group) const {
    if (has_static_layers()) return std::ssize(group.layers);
    int64_t elements = 0;
    for (const size_t i : group.layers) elements += blank_.layers[i].tensor().numel();
    return elements;
  }

  /// Raises the precision where that removes most loss for its cost. False if nothing would stay
  /// compressed.
  bool back_off(const PendingModel& pending, double loss) {
    std::vector<Group> groups = groups_of(pending);
    std::ranges::stable_sort(groups, std::greater(), [&](const Group& group) {
      return group.loss / static_cast<double>(cost_of(group));
    });
    double left = 0;
    for (const Group& group : groups) left += group.loss;
    // The groups' losses add up only roughly, so the aim is a share of their sum.
    constexpr double kAim = 0.7;
    const double goal = kAim * accepted_ * left / loss;
    constexpr double kGainOfOneBit = 4;
    if (!config_.data().empty() && !has_static_layers() && loss < kGainOfOneBit * accepted_ &&
        is_spread(groups, left - goal) && widen_rotated_layers())
      return true;
    for (const Group& group : groups) {
      const auto [precision, remaining] = remedy_for(group);
      // A loss that is spread over static layers does not yet justify leaving them all in float.
      if (precision == Precision::kExact && group.layers.size() > 1 && add_eighth_bit(group)) {
        left -= group.loss / 2;
      } else {
        for (const size_t i : group.layers) raise(blank_.layers[i].safeguard, precision);
        left -= group.loss - remaining;
      }
      if (left <= goal) break;
    }
    return std::ranges::any_of(groups, [&](const Group& group) {
      return blank_.layers[group.layers[0]].safeguard.precision != Precision::kExact;
    });
  }

  static void raise(Safeguard& safeguard, Precision precision) {
    if (precision <= safeguard.precision) return;
    safeguard.precision = precision;
    safeguard.reason = safeguard.static_bits > 0 && precision == Precision::kEightBits
                           ? "dynamic activations, as static ones lost too much"
                           : reason_for(precision);
    if (safeguard.channel_scales.defined() && precision != Precision::kExact)
      append(safeguard.reason, kEvenedOut);
  }

  const Model& model_;
  PendingModel blank_;
  const SmashConfig& config_;
  const OutputCheck& check_;
  const ProgressCallback& progress_;
  Collectives collectives_;
  double accepted_;
};

}  // namespace

PendingModel compress_within_bound(const Model& model, PendingModel blank,
                                   const SmashConfig& config, const OutputCheck& check,
                                   const ProgressCallback& progress) {
  return BackOff(model, std::move(blank), config, check, progress).run();
}

}  // namespace torchsmash
