#include "torchsmash/passes/self_check/output_check.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "torchsmash/base/thread_mode.h"
#include "torchsmash/data/hold_out.h"
#include "torchsmash/data/samples.h"
#include "torchsmash/evaluation/output_divergence.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/logits.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {
namespace {

/// Returns enough batches for a stable measurement, but no more than an eighth of the data.
/// Data-free algorithms finish faster than the model runs on that many, so they get a quarter of
/// them.
int64_t batches_to_check(const Model& model, const DataModule& data, bool learns) {
  const int64_t wanted_samples = learns ? 32 : 8;
  const int64_t wanted_tokens = learns ? kCheckedTokens : kCheckedTokens / 4;
  const Batch batch = data.batch(0);
  const at::Tensor& first = batch.inputs.at(0);
  int64_t enough = (wanted_samples - 1) / std::max<int64_t>(1, samples_in(batch)) + 1;
  if (first.defined() && !first.is_floating_point() && first.dim() == 2) {
    const int64_t tokens = Padding(model, batch).real_part(first, 0).numel();
    enough = std::min(enough, (wanted_tokens - 1) / std::max<int64_t>(1, tokens) + 1);
  }
  return std::min(enough, (data.size() + 7) / 8);
}

/// Returns all outputs except the indices of a ranked list that come with their values, since close
/// values swap places without harm.
std::vector<std::pair<std::string, at::Tensor>> checked_tensors(const c10::IValue& returned) {
  auto tensors = tensors_in(returned);
  for (auto& [path, tensor] : tensors) {
    if (tensor.layout() != at::kStrided) tensor = tensor.to_dense();
    if (tensor.is_complex()) tensor = at::view_as_real(tensor.resolve_conj());
  }
  std::set<std::vector<int64_t>> float_shapes;
  for (const auto& [path, tensor] : tensors) {
    if (tensor.is_floating_point() && tensor.dim() > 1) float_shapes.insert(tensor.sizes().vec());
  }
  std::erase_if(tensors, [&](const auto& item) {
    return !item.second.is_floating_point() && float_shapes.contains(item.second.sizes().vec());
  });
  return tensors;
}

/// A detector may find one object more or less. What either side lacks counts as zeros.
at::Tensor padded_to_cover(const at::Tensor& values, const at::Tensor& other) {
  std::vector<int64_t> margins;
  for (int64_t axis = values.dim() - 1; axis >= 0; --axis)
    margins.insert(margins.end(), {0, std::max<int64_t>(0, other.size(axis) - values.size(axis))});
  return at::constant_pad_nd(values, margins);
}

/// The loss of one output, summed over batches.
class Tally {
 public:
  void add(at::Tensor original, at::Tensor changed, std::optional<int64_t> class_axis,
           const Padding& padding) {
    if (!changed.defined() || changed.dim() != original.dim()) return add_noise(NAN);
    if (changed.sizes() != original.sizes()) {
      changed = padded_to_cover(changed, original);
      original = padded_to_cover(original, changed);
    }
    const auto real = [&](const at::Tensor& values) {
      return class_axis ? padding.real_part(values.movedim(*class_axis, -1), 1)
                        : padding.real_part(values, 0);
    };
    original = real(original);
    changed = real(changed);
    if (original.numel() == 0) return;
    add_values(original, changed);
    if (class_axis && !std::isnan(noise_)) add_scores(original, changed);
  }

  OutputLoss loss(const std::string& path) const {
    OutputLoss loss{.output = path,
                    .sqnr = noise_ == 0 ? INFINITY : 10 * std::log10(signal_ / noise_),
                    .is_integer = is_integer_};
    if (predictions_ > 0) loss.kl_divergence = divergence_ / predictions_;
    return loss;
  }

 private:
  void add_noise(double noise) { noise_ += std::isfinite(noise) ? noise : NAN; }

  /// Where the original is NaN or infinite, there is nothing to lose.
  void add_values(at::Tensor original, at::Tensor changed) {
    if (!original.is_floating_point()) {
      is_integer_ = true;
      signal_ += static_cast<double>(original.numel());
      return add_noise(original.ne(changed).sum().item<double>());
    }
    if (!std::isfinite(original.sum(at::kFloat).item<double>())) {
      const at::Tensor is_finite = original.isfinite();
      changed = changed.masked_select(is_finite);
      original = original.masked_select(is_finite);
    }
    if (original.numel() == 0) return;
    clear_ruled_out(original, changed);
    constexpr int64_t kElementsInCache = 1 << 18;
    const std::vector<at::Tensor> truths = original.flatten().split(kElementsInCache);
    const std::vector<at::Tensor> others = changed.flatten().split(kElementsInCache);
    for (size_t i = 0; i < truths.size(); ++i) {
      const at::Tensor truth = truths[i].to(at::kDouble);
      const at::Tensor error = others[i].to(at::kDouble) - truth;
      signal_ += truth.dot(truth).item<double>();
      add_noise(error.dot(error).item<double>());
    }
  }

  void add_scores(at::Tensor original, at::Tensor changed) {
    original = original.reshape({-1, original.size(-1)});
    changed = changed.reshape_as(original);
    const at::Tensor is_sound = original.amax(1).isfinite() & changed.amax(1).isfinite();
    if (!is_sound.all().item<bool>()) {
      original = original.index({is_sound});
      changed = changed.index({is_sound});
    }
    if (original.numel() == 0) return;
    predictions_ += static_cast<double>(original.size(0));
    divergence_ += kl_distance(original, changed) * static_cast<double>(original.size(0));
  }

  double signal_ = 0;
  double noise_ = 0;
  double divergence_ = 0;
  double predictions_ = 0;
  bool is_integer_ = false;
};

}  // namespace

CheckData take_check_data(const Model& model, Recipe& recipe) {
  SmashConfig& config = recipe.config;
  const DataModule all = config.data();
  const DataModule data = all.for_calibration();
  if (data.empty()) {
    // One token, which is all that a language model needs to show its layers, measures nothing.
    const std::vector<at::Tensor>& example = model.example_inputs();
    if (example.empty() || (example[0].numel() == 1 && !example[0].is_floating_point())) return {};
    return {DataModule({{example}})};
  }
  const bool learns = calibrated_step(config) != nullptr ||
                      std::ranges::any_of(recipe.passes, [](const PassStep& step) {
                        return step.pass().run != nullptr;
                      });
  const int64_t count = batches_to_check(model, data, learns);
  if (!learns) return {data.spread(count)};
  if (data.size() < (recipe.is_default ? 2 : 8)) return {data.spread(count), /*is_held_out=*/false};
  const auto [held_out, rest] = hold_out_few(data, count);
  // A text's windows for calibration are a few of those for training.
  const at::Tensor first = data.batch(0).inputs.at(0);
  const bool may_train_on_them = has_phase(config, Phase::kRecover) && !all.validation().empty() &&
                                 first.defined() && !first.is_floating_point();
  const DataModule train = may_train_on_them ? without(all.train(), held_out) : all.train();
  config.add_data(!all.validation().empty() ? DataModule::from_splits(train, rest, all.test())
                  : !all.train().empty()    ? DataModule::from_splits(rest, {}, all.test())
                                            : rest);
  return {held_out};
}

OutputCheck::OutputCheck(const Model& original, const std::vector<Layer>& layers, CheckData data)
    : data_(std::move(data)) {
  ScopedFloat32 as_float32(original, data_.batches.batch(0).inputs, ScopedFloat32::When::kOnUse);
  float32_mode_ = as_float32.method();
  const InferenceScope scope(original);
  for (int64_t i = 0; i < batches(); ++i) {
    const Batch batch = data_.batches.batch(i);
    paddings_.emplace_back(original, batch);
    c10::IValue returned = as_float32.take_trial_output();
    if (returned.isNone()) returned = scope.run(data_.batches.batch(i).inputs);
    std::vector<Original>& kept = originals_.emplace_back();
    for (const auto& [path, values] : checked_tensors(returned)) {
      const Output output{values, path, values.is_same(select_output(original, returned))};
      kept.push_back({path, values.clone(), known_class_axis(original, batch, output, layers)});
    }
  }
}

QualityCheck OutputCheck::measure(const Model& model, const Replacements& replacements,
                                  int64_t most_batches) const {
  QualityCheck check{.is_held_out = data_.is_held_out};
  std::map<std::string, Tally> tallies;
  std::vector<std::string> paths;
  const ScopedFloat32 as_float32(model, float32_mode_);
  const ScopedWeights scoped_weights(replacements);
  const ThreadMode as_in_use(ThreadMode::kQualityCheck);
  const InferenceScope scope(model);
  for (int64_t i = 0; i < std::min(batches(), most_batches); ++i) {
    const Batch batch = data_.batches.batch(i);
    check.samples += samples_in(batch);
    const auto tensors = checked_tensors(scope.run(batch.inputs));
    std::map<std::string, at::Tensor> changed(tensors.begin(), tensors.end());
    for (const auto& [path, values, class_axis] : originals_[i]) {
      if (!tallies.contains(path)) paths.push_back(path);
      tallies[path].add(values, changed[path], class_axis, paddings_[i]);
    }
  }
  for (const std::string& path : paths) check.outputs.push_back(tallies[path].loss(path));
  // A report counts the calls that the user makes.
  for (const auto& packed : replacements.packed) {
    if (packed != nullptr) packed->calls().fused = packed->calls().dense = 0;
  }
  return check;
}

bool OutputCheck::has_too_few_integers() const {
  constexpr int64_t kMin = 300;  // If none of so many differs, under 1% do, with 95% confidence.
  int64_t count = 0;
  for (const std::vector<Original>& outputs : originals_) {
    for (const Original& output : outputs)
      count += output.values.is_floating_point() ? 0 : output.values.numel();
  }
  return count > 0 && count < kMin;
}

int64_t OutputCheck::positions() const {
  int64_t count = 0;
  for (size_t i = 0; i < originals_.size(); ++i) {
    if (originals_[i].empty()) continue;
    const at::Tensor real = paddings_[i].real_part(originals_[i][0].values, 1);
    count += real.dim() < 2 ? real.numel() : real.numel() / std::max<int64_t>(1, real.size(-1));
  }
  return count;
}

}  // namespace torchsmash
