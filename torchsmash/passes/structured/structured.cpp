// Structured pruning: chooses the channels to remove, verifies the choice and shrinks the tensors.
#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <map>

#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/analysis/mac_counter.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/evaluation/output_divergence.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/replacements.h"
#include "torchsmash/model/scoped_float32.h"
#include "torchsmash/passes/pass.h"
#include "torchsmash/passes/structured/coupling.h"
#include "torchsmash/passes/structured/importance.h"
#include "torchsmash/passes/structured/repair.h"
#include "torchsmash/pipeline/weight_slot.h"

namespace torchsmash {
namespace {

using Part = Member::Part;

/// For each group, a flag for each channel that stays.
using Kept = std::vector<at::Tensor>;

/// Expands the groups' flags to one flag for each element along the member's axis.
at::Tensor flags_along(const Member& member, const Kept& kept) {
  std::vector<at::Tensor> parts;
  for (const auto [group, repeat] : member.spans)
    parts.push_back(kept[group].repeat_interleave(repeat));
  return at::cat(parts);
}

bool is_same_output(const at::Tensor& expected, const at::Tensor& output) {
  if (output.sizes() != expected.sizes()) return false;
  const double tolerance = output.element_size() > 2 && output.is_cpu() ? 1e-6 : 1e-3;
  return relative_error(expected.nan_to_num(0, 0, 0), output.nan_to_num(0, 0, 0).to(at::kDouble)) <=
         tolerance;
}

class ChannelPruner {
 public:
  ChannelPruner(const Model& model, const std::vector<Layer>& layers,
                const std::vector<bool>& chosen, Batch probe, const Structured& options)
      : model_(model),
        layers_(layers),
        chosen_(chosen),
        probe_({std::move(probe)}),
        options_(options) {
    const ScopedFloat32 as_float32(model, inputs());
    coupling_ = trace_channels(model, layers, inputs());
    all_macs_ = macs();
    block_unfit_groups();
  }

  const Coupling& coupling() const { return coupling_; }
  int64_t all_macs() const { return all_macs_; }

  int64_t macs() const {
    const ScopedFloat32 as_float32(model_, inputs());
    const InferenceScope scope(model_);
    return count_macs([&] { scope.run(inputs()); });
  }

  std::vector<std::string> obstacles() const {
    std::vector<std::string> all(layers_.size());
    for (const Member& member : coupling_.members) {
      if (member.part == Part::kProducer && chosen_[member.layer])
        all[member.layer] = coupling_.groups[member.spans[0].group].obstacle;
    }
    return all;
  }

  void check_any_is_free() const {
    if (std::ranges::any_of(coupling_.groups, &std::string::empty, &ChannelGroup::obstacle)) return;
    const std::vector<std::string> all = obstacles();
    const auto first = std::ranges::find_if_not(all, &std::string::empty);
    if (first == all.end())
      fail(
          "structured has nothing to remove: it is given no linear layer or convolution with "
          "ordinary weights, which excludes those from an earlier pruner, quantizer or half");
    fail("structured has nothing to remove: the channels of '{}', for one, {}",
         layers_[first - all.begin()].path(), *first);
  }

  /// Chooses by `scores`, and again for as long as trials find groups that must stay whole.
  Kept choose(const std::vector<at::Tensor>& scores) {
    while (true) {
      check_any_is_free();
      const double share = *options_.macs > 0 ? share_for_macs() : *options_.sparsity;
      Kept kept;
      std::vector<size_t> shrunk;
      for (size_t group = 0; group < scores.size(); ++group) {
        const at::Tensor best = scores[group]
                                    .argsort(/*stable=*/true, 0, /*descending=*/true)
                                    .slice(0, 0, count_at(group, share));
        kept.push_back(at::zeros(scores[group].sizes(), at::kBool).index_fill_(0, best, true));
        if (best.numel() < scores[group].numel()) shrunk.push_back(group);
      }
      if (shrunk.empty())
        fail(
            "structured has nothing to remove: a share of {} rounds to no channel; lower "
            "`multiple`",
            share);
      if (pass_trials(kept, shrunk)) return kept;
    }
  }

  /// Cuts the `repaired` values, or where those are undefined the layers' own.
  Replacements cut(const Kept& kept, const std::vector<at::Tensor>& repaired) const {
    Replacements result(layers_);
    for (const Member& member : coupling_.members) {
      const at::Tensor flags = flags_along(member, kept);
      if (flags.all().item<bool>()) continue;
      const at::Tensor& tensor = layers_[member.layer].tensor();
      at::Tensor& values = result.values[member.layer];
      if (!values.defined())
        values = repaired[member.layer].defined() ? repaired[member.layer].to(tensor.options())
                                                  : tensor.detach();
      values = values.index_select(member.axis, flags.nonzero().flatten().to(tensor.device()))
                   .contiguous(tensor.suggest_memory_format());
    }
    return result;
  }

 private:
  std::vector<at::Tensor> inputs() const { return probe_.batch(0).inputs; }

  void block_unfit_groups() {
    std::vector<bool> is_read(coupling_.groups.size());
    for (const Member& member : coupling_.members) {
      for (const ChannelSpan& span : member.spans) {
        is_read[span.group] = is_read[span.group] || member.part == Part::kConsumer;
        std::string& obstacle = coupling_.groups[span.group].obstacle;
        if (obstacle.empty() && member.part == Part::kProducer && !chosen_[member.layer])
          obstacle = fmt::format("are also those of '{}', which is not in target_modules",
                                 layers_[member.layer].path());
      }
    }
    for (size_t group = 0; group < is_read.size(); ++group) {
      std::string& obstacle = coupling_.groups[group].obstacle;
      if (obstacle.empty() && !is_read[group]) obstacle = "reach no other layer";
    }
  }

  /// Returns the number of channels to keep. Kernels are fastest on multiples of 16 or 32.
  int64_t count_at(size_t group, double share) const {
    const auto& [size, obstacle] = coupling_.groups[group];
    if (!obstacle.empty()) return size;
    auto multiple = *options_.multiple;
    if (multiple == 0)
      multiple =
          static_cast<int64_t>(std::clamp<uint64_t>(std::bit_floor<uint64_t>(size / 4), 1, 32));
    // Of the sizes that would step down at the same share, the largest does so first.
    const auto count = static_cast<double>(size);
    const int64_t steps =
        std::llround((1 - share - 1e-7 * std::log2(count)) * count / static_cast<double>(multiple));
    return std::min(size, std::max<int64_t>(steps, 1) * multiple);
  }

  double macs_removed_at(double share) const {
    std::vector<double> left(layers_.size(), 1);
    for (const Member& member : coupling_.members) {
      double count = 0;
      for (const auto [group, repeat] : member.spans)
        count += static_cast<double>(count_at(group, share) * repeat);
      left[member.layer] *=
          count / static_cast<double>(layers_[member.layer].tensor().size(member.axis));
    }
    double removed = 0;
    for (size_t i = 0; i < left.size(); ++i)
      removed += (1 - left[i]) * static_cast<double>(coupling_.macs[i]);
    return removed / static_cast<double>(all_macs_);
  }

  /// Returns the smallest fraction of channels that removes the requested MACs.
  double share_for_macs() const {
    const auto wanted = *options_.macs;
    if (macs_removed_at(1) < wanted)
      fail_budget("structured can remove at most {:.1f}% of the MACs, not {:.1f}%",
                  100 * macs_removed_at(1), 100 * wanted);
    double low = 0;
    double high = 1;
    while (high - low > 1e-9)
      (macs_removed_at((low + high) / 2) < wanted ? low : high) = (low + high) / 2;
    return high;
  }

  /// Whether the smaller model gives what the whole one does with zeros for the same channels.
  bool equals_masked(const Kept& kept) const {
    const ScopedFloat32 as_float32(model_, inputs());
    Replacements masked(layers_);
    for (const Member& member : coupling_.members) {
      const at::Tensor& tensor = layers_[member.layer].tensor();
      const at::Tensor gone = flags_along(member, kept).logical_not().nonzero().flatten();
      if (member.part == Part::kConsumer && gone.numel() > 0)
        masked.values[member.layer] =
            tensor.detach().index_fill(member.axis, gone.to(tensor.device()), 0);
    }
    const auto output_on = [&](const Replacements& replacements) {
      const ScopedWeights scoped_weights(replacements);
      std::vector<at::Tensor> outputs;
      InferenceScope(model_).run(inputs()).visit([&](const c10::IValue& item) {
        if (item.isTensor() && item.toTensor().defined())
          outputs.push_back(item.toTensor().clone());
        return false;
      });
      return outputs;
    };
    const std::vector<at::Tensor> expected = output_on(masked);
    try {
      return std::ranges::equal(
          expected, output_on(cut(kept, std::vector<at::Tensor>(layers_.size()))), is_same_output);
    } catch (const std::exception&) {
      return false;
    }
  }

  /// Blocks those of `groups` that fail the trial, which it finds by bisection.
  bool pass_trials(const Kept& kept, std::span<const size_t> groups) {
    Kept tried;
    for (const at::Tensor& flags : kept) tried.push_back(at::ones_like(flags));
    for (const size_t group : groups) tried[group] = kept[group];
    if (equals_masked(tried)) return true;
    if (groups.size() > 1) {
      const bool first_passes = pass_trials(kept, groups.first(groups.size() / 2));
      if (!pass_trials(kept, groups.subspan(groups.size() / 2)) || !first_passes) return false;
    }
    for (const size_t group : groups)
      coupling_.groups[group].obstacle = "have a number that the model's code depends on";
    return false;
  }

  const Model& model_;
  const std::vector<Layer>& layers_;
  const std::vector<bool>& chosen_;
  DataModule probe_;
  const Structured& options_;
  Coupling coupling_;
  int64_t all_macs_ = 0;
};

/// For each layer that calibration can fit, the flags of its input channels if any go.
std::vector<at::Tensor> kept_inputs(const std::vector<Layer>& layers, const Coupling& coupling,
                                    const Kept& kept) {
  std::vector<at::Tensor> all(layers.size());
  for (const Member& member : coupling.members) {
    const Layer& layer = layers[member.layer];
    if (member.part != Part::kConsumer || layer.usage.role == Role::kOther ||
        layer.axes().back() != member.axis)
      continue;
    if (at::Tensor flags = flags_along(member, kept); !flags.all().item<bool>())
      all[member.layer] = std::move(flags);
  }
  return all;
}

/// Removes channels that only `chosen` layers produce. Returns, for each chosen layer that keeps
/// all of its outputs, the reason.
std::vector<std::string> prune_channels(const PassContext& context, const std::vector<bool>& chosen,
                                        const Structured& options) {
  const auto& [model, config, pending, progress] = context;
  const std::vector<Layer>& layers = pending.layers;
  std::vector<std::string>& warnings = pending.report.warnings;
  const DataModule data = config.data().for_calibration();
  if (data.empty() && model.example_inputs().empty())
    fail(
        "structured follows the channels through a call, so it needs data or the model's example "
        "inputs; give add_data, or --data");
  ChannelPruner pruner(model, layers, chosen,
                       data.empty() ? Batch{model.example_inputs()} : data.batch(0), options);
  pruner.check_any_is_free();
  const Kept kept =
      pruner.choose(options.importance == Structured::Importance::kTaylor
                        ? taylor_importance(model, layers, pruner.coupling(), data, progress)
                        : magnitude_importance(layers, pruner.coupling()));
  for (const std::string& name : model.backend().other_methods()) {
    warnings.push_back(fmt::format(
        "structured did not trace the method '{}', which may now give fewer channels, or fail",
        name));
  }
  std::vector<at::Tensor> repaired(layers.size());
  if (options.repair && data.empty()) {
    warnings.emplace_back(
        "without data, structured did not repair the next layers, which loses much quality");
  } else if (options.repair) {
    repaired = repair_layers(model, layers, kept_inputs(layers, pruner.coupling(), kept), data,
                             warnings, progress);
  }
  const Replacements smaller = pruner.cut(kept, repaired);
  const ScopedWeights scoped_weights(smaller);
  pending.values = smaller.values;
  pending.report.slimming = {pruner.all_macs(), pruner.macs()};
  return pruner.obstacles();
}

void imply_structured(nlohmann::json& options) {
  const bool has_macs = options.value("macs", 0.0) > 0;
  if (has_macs && options.value("sparsity", 0.0) > 0) fail("give sparsity or macs, not both");
  if (has_macs) options["sparsity"] = 0.0;
  if (!has_macs && options.value("sparsity", 0.5) == 0) fail("sparsity must be above 0");
  if (options.value("sparsity", 0.0) == 1 || options.value("macs", 0.0) == 1)
    fail("a share of 1 would leave nothing");
}

Needs structured_needs(const Structured& options) {
  return options.importance == Structured::Importance::kTaylor ? Needs::kInputs : Needs::kNothing;
}

void allow_resizing(const Model& copy, const SmashConfig& /*config*/) {
  copy.backend().allow_resizing();
}

void remove_channels(const PassContext& context, OptionValues options) {
  const auto& [model, config, pending, progress] = context;
  for (const Layer& layer : pending.layers) check_layer(layer, /*is_compressed=*/false);
  const std::vector<bool> chosen = Targeted(config, options.json, pending.layers).chosen;
  const std::vector<std::string> obstacles = prune_channels(context, chosen, options);
  std::map<std::string, std::vector<std::string>> by_obstacle;
  for (size_t i = 0; i < pending.layers.size(); ++i) {
    if (pending.values[i].defined()) {
      context.record(i, Structured::kName);
    } else if (chosen[i] && pending.is_open(i)) {
      pending.report.weights[i].skipped = "structured found no channel of it to remove";
    }
    const std::string& obstacle = obstacles[i];
    if (obstacle.empty()) continue;
    if (!pending.values[i].defined())
      pending.report.weights[i].skipped = "its channels " + obstacle;
    if (obstacle != kAreOutputs) by_obstacle[obstacle].push_back(pending.layers[i].path());
  }
  std::vector<std::string>& warnings = pending.report.warnings;
  for (const auto& [obstacle, paths] : by_obstacle) {
    warnings.push_back(
        fmt::format("structured kept the channels of {}: they {}", first_of(paths), obstacle));
    if (config.strict()) fail("{}, which strict does not allow", warnings.back());
  }
}

}  // namespace

void Structured::declare(OptionList& list) {
  list.add("sparsity", sparsity, 0.25, "the share of each layer's channels to remove", {0, 1});
  list.add("macs", macs, 0.0, "instead, the share of the model's MACs", {0, 1});
  list.add("importance", importance, "taylor needs data", {.words = {"magnitude", "taylor"}});
  list.add("repair", repair, "with data, refits the next layers to the channels that stay");
  list.add("multiple", multiple, 0,
           "of the channels that stay; 0 takes up to 32, by the layer's width");
}

Algorithm structured_algorithm() {
  return {
      .name = Structured::kName,
      .summary =
          "Structured pruning: removes whole channels and neurons, which needs no special kernel.",

      .options = options_of<Structured>(),
      .imply = imply_structured,
      .needs = structured_needs,
      .pass = Pass{.phase = Phase::kResize, .prepare = allow_resizing, .run = remove_channels}};
}

}  // namespace torchsmash
