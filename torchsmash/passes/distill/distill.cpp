// Knowledge distillation: the original model is the teacher, and the compressed one the student.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <map>

#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/data/hold_out.h"
#include "torchsmash/evaluation/output_divergence.h"
#include "torchsmash/model/gradients.h"
#include "torchsmash/model/logits.h"
#include "torchsmash/model/padding.h"
#include "torchsmash/model/scoped_float32.h"
#include "torchsmash/passes/distill/parametrization.h"
#include "torchsmash/passes/pass.h"
#include "torchsmash/pipeline/relative_error.h"
#include "torchsmash/pipeline/weight_slot.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {
namespace {

using Parametrizations = std::map<size_t, std::unique_ptr<Parametrization>>;

constexpr int kRank = 16;
/// The number of evaluations on the held-out batches, of which the best is kept.
constexpr int64_t kChecks = 4;
/// The names of `Distill::Train`.
constexpr std::array kTrainings = {"auto", "scales", "adapters", "weights"};

/// LibTorch's fused step, which passes over memory once. `optim::Adam` is a chain of ops.
class Adam {
 public:
  explicit Adam(const Parametrizations& parametrizations) {
    for (const auto& [index, parametrization] : parametrizations) {
      for (const Parametrization::Leaf& leaf : parametrization->leaves()) {
        states_.push_back({leaf, at::zeros_like(leaf.tensor), at::zeros_like(leaf.tensor),
                           leaf.tensor.new_zeros({})});
      }
    }
  }

  void step(double rate) const {
    for (const auto& [leaf, mean, square, steps] : states_) {
      const at::Tensor gradient = std::exchange(leaf.tensor.mutable_grad(), {});
      if (!gradient.defined() || !std::isfinite(gradient.sum().item<float>())) continue;
      at::_fused_adam_({leaf.tensor.detach()}, {gradient.contiguous()}, {mean}, {square}, {},
                       {steps.add_(1)}, rate * leaf.unit, /*beta1=*/0.9, /*beta2=*/0.99,
                       /*weight_decay=*/0, /*eps=*/1e-12,
                       /*amsgrad=*/false, /*maximize=*/false);
    }
  }

 private:
  struct State {
    Parametrization::Leaf leaf;
    at::Tensor mean;
    at::Tensor square;
    at::Tensor steps;
  };

  std::vector<State> states_;
};

/// Linear warm-up for a twentieth of the steps, and then linear decay to zero.
double learning_rate_factor(int64_t step, int64_t steps) {
  const double done = static_cast<double>(step) / static_cast<double>(steps + 1);
  return std::min(20 * done, (1 - done) / 0.95);
}

at::Tensor loss_gradient(std::optional<int64_t> class_axis, const Padding& padding,
                         const at::Tensor& teacher_output, const at::Tensor& output) {
  if (output.sizes() != teacher_output.sizes())
    fail("the compressed model's output has another shape than the original's");
  if (!class_axis)
    return padding.cleared(output - teacher_output)
        .div_(padding.cleared(teacher_output).square().sum().clamp_min(1e-30));
  const at::Tensor gaps = output.softmax(*class_axis)
                              .sub_(teacher_output.softmax(*class_axis))
                              .movedim(*class_axis, -1);
  const int64_t positions = padding.real_part(gaps, 1).numel() / gaps.size(-1);
  return padding.cleared(gaps).div_(positions).movedim(-1, *class_axis);
}

void backpropagate(const Model& model, Replacements student,
                   const Parametrizations& parametrizations, Batch batch,
                   std::optional<int64_t> class_axis) {
  const Padding padding(model, batch);
  const DataModule copies({std::move(batch)});  // The model may overwrite its inputs.
  const InferenceScope scope(model);
  const at::Tensor teacher_output =
      select_output(model, scope.run(copies.batch(0).inputs)).to(at::kFloat).clone();
  std::vector<const ModuleTensor*> wanted;
  for (const auto& [index, parametrization] : parametrizations) {
    student.packed[index] = nullptr;
    student.values[index] = parametrization->values();
    wanted.push_back(&student.layers[index]);
  }
  const ScopedWeights scoped_weights(student);
  std::vector<at::Tensor> gradients =
      gradients_of(model, scope, copies.batch(0).inputs, wanted,
                   std::bind_front(loss_gradient, class_axis, padding, teacher_output));
  auto next = gradients.begin();
  for (const auto& [index, parametrization] : parametrizations) {
    if (const at::Tensor gradient = std::move(*next++); gradient.defined())
      parametrization->backward(gradient);
  }
}

DataModule training_set(const DataModule& data) {
  return data.train().empty() ? data.for_calibration() : data.train();
}

Parametrizations parametrize_layers(const PassContext& context, OptionValues values) {
  const Distill options = values;
  const PendingModel& student = context.pending;
  const auto [chosen, has_include] = Targeted(context.config, values.json, student.layers);
  Parametrizations parametrizations;
  bool differs = false;
  for (size_t i = 0; i < chosen.size(); ++i) {
    differs = differs || student.replaces(i);
    const Usage& usage = student.layers[i].usage;
    if (!chosen[i] || (!has_include && (usage.is_embedding() || usage.head != Head::kNo))) continue;
    const bool is_pruned = student.report.weights[i].zeros.has_value();
    if (auto parametrization = parametrization_for(student, i, is_pruned, options))
      parametrizations[i] = std::move(parametrization);
  }
  if (!differs)
    fail(
        "distill has nothing to recover; give it in one run with a pruner or a quantizer, so that "
        "it has the original as its teacher");
  if (parametrizations.empty())
    fail("distill has nothing to train with train={}",
         kTrainings.at(static_cast<size_t>(options.train)));

  return parametrizations;
}

/// Trains `student` to reproduce the outputs of `model`, and leaves it with the weights that did
/// best on the held-out batches.
RecoveryReport train_student(const Model& model, Replacements& student,
                             const Parametrizations& parametrizations, const DataModule& all,
                             const Distill& options, const ProgressCallback& progress) {
  const auto [held_out, training] = hold_out(all, std::max<int64_t>(8, all.size() / 4));
  const ScopedFloat32 as_float32(model, all.batch(0).inputs);
  // Under KL a regressor's outputs would drift together. The squared error suits logits too.
  const std::optional<int64_t> class_axis =
      options.loss != Distill::Loss::kError
          ? find_class_axis(model, all.batch(0), student.layers, options.loss == Distill::Loss::kKl)
          : std::nullopt;
  std::vector<Batch> batches(held_out.size());
  for (int64_t i = 0; i < held_out.size(); ++i) batches[i] = held_out.batch(i);
  const OutputDivergence divergence(model, batches, class_axis);
  const auto loss_of = [&](const Replacements& candidate) {
    const ScopedWeights scoped_weights(candidate);
    return divergence.loss();
  };
  RecoveryReport result{.distance = class_axis ? "kl" : "error", .before = loss_of(student)};
  if (!std::isfinite(result.before))
    fail("the compressed model returns NaN or infinity, from which distill cannot start");
  result.after = result.before;

  const int64_t steps = result.steps = *options.steps;
  const Adam optimizer(parametrizations);
  const at::Generator shuffler = at::detail::createCPUGenerator(0);
  at::Tensor order;
  for (int64_t step = 1; step <= steps; ++step) {
    if (progress) progress({.stage = "Distilling", .done = step - 1, .total = steps});
    const int64_t place = (step - 1) % training.size();
    if (place == 0) order = at::randperm(training.size(), shuffler);
    backpropagate(model, student, parametrizations, training.batch(order[place].item<int64_t>()),
                  class_axis);
    optimizer.step(*options.learning_rate * learning_rate_factor(step, steps));
    if (step * kChecks / steps == (step - 1) * kChecks / steps) continue;
    Replacements candidate = student;
    const auto store = [&](const auto& item) {
      return item.second->store_in(candidate, item.first);
    };
    const double loss = std::ranges::all_of(parametrizations, store) ? loss_of(candidate) : NAN;
    if (!(loss < result.after)) continue;
    student = std::move(candidate);
    result.after = loss;
    result.best_step = step;
  }
  if (progress) progress({.stage = "Distilling", .done = steps, .total = steps});
  return result;
}

void imply_distill(nlohmann::json& options) {
  if (!options.contains("rank")) return;
  options.emplace("train", "adapters");
  if (options["train"] != "adapters" && options["rank"] != kRank)
    fail("rank is for train=adapters");
}

void check_training_data(const Model& /*copy*/, const SmashConfig& config) {
  if (training_set(config.data()).size() < 2)
    fail("distill needs at least two batches, as it holds some out");
}

void recover(const PassContext& context, OptionValues options) {
  const auto& [model, config, pending, progress] = context;
  const Parametrizations parametrizations = parametrize_layers(context, options);
  pending.report.recovery = train_student(model, pending, parametrizations,
                                          training_set(config.data()), options, progress);
  if (pending.report.recovery->best_step == 0) {
    pending.report.warnings.emplace_back(
        "distill changed nothing, as no step helped on the held-out data; try more data or a lower "
        "learning_rate");
    return;
  }
  for (const auto& [i, parametrization] : parametrizations) {
    context.record(i, Distill::kName);
    std::optional<double>& error = pending.report.weights[i].error;
    if (!error) continue;
    const at::Tensor before =
        (pending.values[i].defined() ? pending.values[i] : dense(pending.layers[i].tensor()))
            .to(at::kFloat);
    RelativeError change;
    change.add(pending.packed[i]->dequantize(), before);
    error = change.value();
  }
}

}  // namespace

void Distill::declare(OptionList& list) {
  list.add("train", train,
           "beside norms and biases; auto trains quantization scales, and float weights",
           {.words = {kTrainings.begin(), kTrainings.end()}});
  list.add("steps", steps, 128, "training steps, of one batch each", {1});
  list.add("learning_rate", learning_rate, 0.002, "relative to each tensor's size", {0, 1});
  list.add("rank", rank, kRank, "of the LoRA adapters", {1});
  list.add("loss", loss, "kl for logits, or else the squared error",
           {.words = {"auto", "kl", "error"}});
}

Algorithm distill_algorithm() {
  return {.name = Distill::kName,
          .summary =
              "Knowledge distillation: trains the compressed model on the original's outputs, "
              "without labels.",

          .options = options_of<Distill>(),
          .imply = imply_distill,
          .needs = needs_inputs,
          .pass = Pass{.phase = Phase::kRecover, .prepare = check_training_data, .run = recover}};
}

}  // namespace torchsmash
