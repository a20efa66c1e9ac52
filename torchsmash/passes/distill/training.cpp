#include "torchsmash/passes/distill/training.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <map>

#include "torchsmash/base/fail.h"
#include "torchsmash/data/hold_out.h"
#include "torchsmash/evaluation/output_divergence.h"
#include "torchsmash/model/gradients.h"
#include "torchsmash/model/logits.h"
#include "torchsmash/model/padding.h"
#include "torchsmash/model/scoped_float32.h"
#include "torchsmash/passes/distill/parametrization.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {
namespace {

using Train = Distill::Train;
using Parametrizations = std::map<size_t, std::unique_ptr<Parametrization>>;

constexpr int64_t kChecks = 4;

/// Freezing makes parameters of these, which no gradient may reach.
bool is_statistic(const std::string& name) {
  return name.ends_with("running_mean") || name.ends_with("running_var") ||
         name.ends_with("inv_freq");
}

/// Null if there is nothing to train.
std::unique_ptr<Parametrization> parametrization_for(const Replacements& student, size_t index,
                                                     bool is_pruned, const Distill& options) {
  const Layer& layer = student.layers[index];
  const bool is_resized = student.values[index].defined();
  const at::Tensor& tensor = is_resized ? student.values[index] : layer.tensor();
  const Train train = options.train;
  if (const auto& packed = student.packed[index]) {
    const int64_t most_rank =
        packed->rows() * packed->columns() / (packed->rows() + packed->columns()) / 2;
    const bool adapts = train == Train::kAdapters && !layer.usage.may_be_grouped;
    auto parametrization =
        parametrize_compressed(*packed, {.train = train,
                                         .rank = adapts ? std::min(*options.rank, most_rank) : 0,
                                         .is_pruned = is_pruned,
                                         .original = dense(tensor)});
    return parametrization->leaves().empty() ? nullptr : std::move(parametrization);
  }
  if (!layer.is_parameter || !tensor.is_floating_point() || tensor.numel() == 0 ||
      tensor.layout() != at::kStrided || payload_of(tensor) != nullptr ||
      is_statistic(layer.name()) || !tensor.isfinite().all().item<bool>())
    return nullptr;
  const bool trains_matrix = layer.usage.role != Role::kOther &&
                             (train == Train::kWeights || (train == Train::kAuto && is_resized));
  return tensor.dim() == 1 || trains_matrix ? parametrize_plain(tensor.detach()) : nullptr;
}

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

/// It rises for a twentieth of the steps, and then falls to zero.
double share_of_rate(int64_t step, int64_t steps) {
  const double done = static_cast<double>(step) / static_cast<double>(steps + 1);
  return std::min(20 * done, (1 - done) / 0.95);
}

at::Tensor loss_gradient(std::optional<int64_t> class_axis, const Padding& padding,
                         const at::Tensor& taught, const at::Tensor& output) {
  if (output.sizes() != taught.sizes())
    fail("the compressed model's output has another shape than the original's");
  if (!class_axis)
    return padding.cleared(output - taught)
        .div_(padding.cleared(taught).square().sum().clamp_min(1e-30));
  const at::Tensor gaps =
      output.softmax(*class_axis).sub_(taught.softmax(*class_axis)).movedim(*class_axis, -1);
  const int64_t positions = padding.real_part(gaps, 1).numel() / gaps.size(-1);
  return padding.cleared(gaps).div_(positions).movedim(-1, *class_axis);
}

void take_gradients(const Model& model, Replacements student,
                    const Parametrizations& parametrizations, Batch batch,
                    std::optional<int64_t> class_axis) {
  const Padding padding(model, batch);
  const DataModule copies({std::move(batch)});  // The model may overwrite its inputs.
  const InferenceScope scope(model);
  const at::Tensor taught =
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
                   std::bind_front(loss_gradient, class_axis, padding, taught));
  auto next = gradients.begin();
  for (const auto& [index, parametrization] : parametrizations) {
    if (const at::Tensor gradient = std::move(*next++); gradient.defined())
      parametrization->pass_back(gradient);
  }
}

}  // namespace

DataModule training_set(const DataModule& data) {
  return data.train().empty() ? data.for_calibration() : data.train();
}

Recovered distill(const Model& model, Replacements& student, const std::vector<bool>& chosen,
                  const std::vector<bool>& is_pruned, const DataModule& data,
                  const Distill& options, const ProgressCallback& progress) {
  Parametrizations parametrizations;
  bool differs = false;
  for (size_t i = 0; i < chosen.size(); ++i) {
    differs = differs || student.replaces(i);
    if (auto parametrization =
            chosen[i] ? parametrization_for(student, i, is_pruned[i], options) : nullptr)
      parametrizations[i] = std::move(parametrization);
  }
  if (!differs)
    fail(
        "distill has nothing to recover; give it in one run with a pruner or a quantizer, so that "
        "it has the original as its teacher");
  if (parametrizations.empty())
    fail("distill has nothing to train with train={}",
         kTrainings.at(static_cast<size_t>(options.train)));

  const DataModule all = training_set(data);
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
  Recovered result{.distance = class_axis ? "kl" : "error", .before = loss_of(student)};
  if (!std::isfinite(result.before))
    fail("the compressed model returns NaN or infinity, from which distill cannot start");
  result.after = result.before;

  const auto steps = *options.steps;
  const Adam optimizer(parametrizations);
  const at::Generator shuffler = at::detail::createCPUGenerator(0);
  at::Tensor order;
  for (int64_t step = 1; step <= steps; ++step) {
    if (progress) progress({.stage = "Distilling", .done = step - 1, .total = steps});
    const int64_t place = (step - 1) % training.size();
    if (place == 0) order = at::randperm(training.size(), shuffler);
    take_gradients(model, student, parametrizations, training.batch(order[place].item<int64_t>()),
                   class_axis);
    optimizer.step(*options.learning_rate * share_of_rate(step, steps));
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
  if (result.best_step > 0) {
    for (const auto& [index, parametrization] : parametrizations) result.changed.push_back(index);
  }
  return result;
}

}  // namespace torchsmash
