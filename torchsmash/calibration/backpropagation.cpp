#include "torchsmash/calibration/backpropagation.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/model/logits.h"
#include "torchsmash/model/padding.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"
#include "torchsmash/weights/format/quantize.h"

namespace torchsmash {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using TensorMap = std::function<at::Tensor(const at::Tensor&)>;

/// A step of the model that keeps no tensor for the backward pass.
struct WatchedStep : torch::autograd::Function<WatchedStep> {
  struct Work : torch::CustomClassHolder {
    TensorMap forward;
    TensorMap backward;
    Backpropagation::Take take;
    std::weak_ptr<void>
        run;  ///< The functions above must not outlive it, but a model may keep a graph.
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& /*anchor*/, const c10::intrusive_ptr<Work>& work) {
    context->saved_data["work"] = c10::IValue::make_capsule(work);
    return work->forward(x);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto capsule = context->saved_data["work"].toCapsule();
    const auto& work = static_cast<const Work&>(*capsule);
    if (work.run.expired()) return variable_list(3);
    if (work.take) work.take(gradients[0].to(at::kFloat));
    return {context->needs_input_grad(0) ? work.backward(gradients[0]) : at::Tensor(), {}, {}};
  }
};

/// Random signs. Each row is the one before it moved by a place, which saves drawing them all.
at::Tensor sign_matrix(int64_t rows, int64_t columns, at::Device device, at::Generator& generator) {
  const at::Tensor signs = 2 * at::randint(2, {rows + columns}, generator, at::kFloat) - 1;
  return signs.to(device).as_strided({rows, columns}, {1, 1});
}

/// Has the covariance `diag(p) - p p^T` for each row of logits, and `diag(1 / p)` for
/// probabilities.
at::Tensor fisher_sample(const at::Tensor& scores, const at::Tensor& signs) {
  constexpr int64_t kElementsInCache = 1 << 17;
  if (are_probabilities(scores.slice(0, 0, 1), 1) && scores.min().item<double>() >= 0)
    return signs * scores.clamp_min(1e-12).rsqrt();
  at::Tensor sample = at::empty(scores.sizes(), scores.options());
  const int64_t step = kElementsInCache / scores.size(1) + 1;
  for (int64_t first = 0; first < scores.size(0); first += step) {
    const auto rows = [&](const at::Tensor& all) { return all.slice(0, first, first + step); };
    const at::Tensor p = rows(scores).softmax(1).nan_to_num_(0);
    const at::Tensor spread = p.sqrt().mul_(rows(signs));
    rows(sample).copy_(spread.addcmul_(p, spread.sum(1, /*keepdim=*/true), -1));
  }
  return sample;
}

at::Tensor random_gradient(const Backpropagation::Target& target, const Padding& padding,
                           at::Generator& generator) {
  const int64_t axis = target.class_axis.value_or(-1);
  at::Tensor values = at::atleast_1d(target.values.detach().to(at::kFloat)).movedim(axis, -1);
  const at::Tensor rows = values.reshape({-1, values.size(-1)});
  const at::Tensor signs = sign_matrix(rows.size(0), rows.size(1), rows.device(), generator);
  at::Tensor sample;
  double divisor = 0;
  if (target.class_axis) {
    sample = fisher_sample(rows, signs);
    const at::Tensor flags = padding.flags_for_output(values, 1);
    divisor = static_cast<double>(rows.size(0)) *
              (flags.defined() ? flags.to(at::kDouble).mean().item<double>() : 1);
  } else {
    sample = signs.contiguous();
    divisor = padding.real_part(values, 0).nan_to_num(0, 0, 0).square().sum().item<double>() / 2;
  }
  sample = padding.cleared(sample.view(values.sizes()));
  sample.mul_(divisor > 0 ? std::sqrt(target.weight / divisor) : 0);
  return sample.movedim(-1, axis).reshape(target.values.sizes()).to(target.values.scalar_type());
}

/// Keeps the parameters out of the graph. Returns what undoes that, and also takes out the buffers
/// that the model has written to.
std::function<void()> freeze(const Model& model) {
  std::vector<std::pair<at::Tensor, bool>> leaves;
  for (const ModuleTensor& entry : tensors_of(model)) {
    for (const at::Tensor& holder : entry.holders) {
      if (!holder.is_leaf() || holder.is_inference()) continue;
      leaves.emplace_back(holder, holder.requires_grad());
      if (holder.requires_grad()) holder.set_requires_grad(false);
    }
  }
  return [leaves] {
    for (const auto& [holder, was_trained] : leaves) {
      if (!holder.is_leaf()) at::Tensor(holder.is_view() ? holder._base() : holder).detach_();
      if (was_trained && !holder.requires_grad()) holder.set_requires_grad(true);
    }
  };
}

/// A failed backward pass leaves its pending steps in this thread's queue, where they keep their
/// weights and activations alive. The queue drops them on its way to a step that comes after all.
void drop_pending_steps() {
  const c10::InferenceMode for_any_caller(false);
  const at::AutoGradMode recording(true);
  const at::Tensor x = at::zeros({}, at::kFloat).requires_grad_();
  const at::Tensor y = x.neg();
  y.grad_fn()->set_sequence_nr(0);
  torch::autograd::grad({y}, {x});
}

}  // namespace

/// Multiplies by a layer's matrix and by its transpose. The gradients need not be exact, so a large
/// matrix runs on quantized copies, which are several times faster than floats.
class Backpropagation::Matrix {
 public:
  /// The copies' memory is taken from `spare_bytes`, if that suffices.
  Matrix(const Layer& layer, int64_t& spare_bytes) : layer_(layer) {
    constexpr int64_t kMinElements = 1 << 16;
    const at::Tensor& weight = layer.tensor();
    if (weight.dim() != 2 || !weight.is_cpu() || weight.numel() < kMinElements ||
        layer.usage.is_embedding() || 2 * weight.numel() > spare_bytes)
      return;
    is_worth_packing_ = true;
    spare_bytes -= 2 * weight.numel();
  }

  at::Tensor forward(const at::Tensor& x, int64_t output_axis, Range rows) {
    // An error in the logits would change the distribution that the gradient is drawn from.
    if (!packs(output_axis) || layer_.usage.head != Head::kNo)
      return at::linear(x, floats(output_axis, rows));
    return packed(output_axis).multiply(x, rows, {});
  }

  at::Tensor backward(const at::Tensor& gradient, int64_t output_axis, Range rows) {
    const at::IntArrayRef sizes = layer_.tensor().sizes();
    if (!packs(output_axis) || rows.end - rows.begin != sizes[output_axis])
      return gradient.matmul(floats(output_axis, rows));
    return packed(1 - output_axis).multiply(gradient, {0, sizes[1 - output_axis]}, {});
  }

 private:
  bool packs(int64_t output_axis) const {
    return is_worth_packing_ && output_axis == layer_.usage.output_axis;
  }

  at::Tensor floats(int64_t output_axis, Range rows) const {
    const at::Tensor values = dense(layer_.tensor()).detach();
    return (output_axis == 0 ? values : values.t()).slice(0, rows.begin, rows.end);
  }

  const PackedWeight& packed(int64_t output_axis) {
    std::optional<PackedWeight>& copy = packed_.at(output_axis);
    if (!copy) {
      copy.emplace(quantize_to_nearest(dense(layer_.tensor()).detach(),
                                       {output_axis, 1 - output_axis}, {.bits = 7}));
    }
    return *copy;
  }

  const Layer& layer_;
  bool is_worth_packing_ = false;
  std::array<std::optional<PackedWeight>, 2> packed_;
};

Backpropagation::Backpropagation(const Model& model, const InferenceScope& scope,
                                 const std::vector<Layer>& layers, std::vector<bool> is_watched,
                                 FindTargets find_targets)
    : model_(model),
      scope_(scope),
      is_watched_(std::move(is_watched)),
      find_targets_(std::move(find_targets)) {
  int64_t spare_bytes = int64_t{1} << 30U;
  // All matmuls are taken over, as autograd would keep a float32 copy of each 16-bit weight.
  for (size_t i = 0; i < layers.size(); ++i) {
    matrices_.emplace_back(layers[i], spare_bytes);
    if (layers[i].usage.role == Role::kOther || is_packed(layers[i].tensor())) continue;
    for (const at::Tensor& holder : layers[i].holders)
      observers_.emplace_back(holder, [this, i](const WeightUse& use) { observe(i, use); });
  }
}

Backpropagation::~Backpropagation() = default;

void Backpropagation::observe(size_t layer, const WeightUse& use) {
  constexpr int64_t kMaxKeptBytes = int64_t{6} << 30U;
  const std::shared_ptr<Run> run = run_.lock();
  if (run == nullptr || !use.input.defined()) return;
  if (is_watched_[layer] || use.input.requires_grad()) {
    // The ops between two layers keep about the first one's outputs and the second one's inputs.
    const std::scoped_lock lock(mutex_);
    const int64_t inputs = use.input.numel();
    const int64_t outputs =
        use.outputs == 0 || inputs == 0 ? inputs : inputs / use.input.size(-1) * use.outputs;
    run->kept_bytes += (inputs + outputs) * static_cast<int64_t>(use.input.element_size());
    if (run->kept_bytes > kMaxKeptBytes)
      fail("a backward pass would hold over 6 GB of activations; give smaller batches");
  }
  const auto step = [this, run, layer, &use](const at::Tensor& x, Range rows, TensorMap forward,
                                             TensorMap backward) {
    const auto work = c10::make_intrusive<WatchedStep::Work>();
    work->forward = std::move(forward);
    work->backward = std::move(backward);
    work->run = run;
    const std::scoped_lock lock(mutex_);
    if (is_watched_[layer]) work->take = run->watch(layer, use, rows);
    return WatchedStep::apply(x, work->take ? run->anchor : run->anchor.detach(), work);
  };
  if (use.kind == WeightUse::Kind::kMatmul && use.fusable) {
    use.product = [step, &matrix = matrices_[layer], &use](Range rows) {
      const int64_t axis = use.output_axis;
      return step(
          use.input, rows,
          [=, &matrix](const at::Tensor& x) { return matrix.forward(x, axis, rows); },
          [=, &matrix](const at::Tensor& g) { return matrix.backward(g, axis, rows); });
    };
  } else if (use.geometry != nullptr && is_watched_[layer]) {
    use.finish = [step](const at::Tensor& y) {
      const auto copy = [](const at::Tensor& values) { return values.clone(); };
      return step(y.movedim(1, -1), {0, y.size(1)}, copy, std::identity()).movedim(-1, 1);
    };
  }
}

std::string Backpropagation::try_to_run(const Batch& batch, uint64_t seed, const Watch& watch) {
  const c10::InferenceMode for_any_caller(false);
  const at::AutoGradMode recording(true);
  const auto run = std::make_shared<Run>(Run{at::zeros({}, at::kFloat).requires_grad_(), watch});
  run_ = run;
  const auto restore = c10::make_scope_exit(freeze(model_));
  // Autograd cannot keep a tensor that was made in inference mode.
  const c10::IValue returned = scope_.run(
      c10::fmap(batch.inputs, [](const at::Tensor& x) { return x.defined() ? x.clone() : x; }));
  const Padding padding(model_, batch);
  at::Generator generator = at::detail::createCPUGenerator(seed);
  variable_list outputs;
  variable_list gradients;
  for (const Target& target : find_targets_(batch, returned)) {
    if (!target.values.requires_grad() || target.values.numel() == 0) continue;
    outputs.push_back(target.values);
    gradients.push_back(random_gradient(target, padding, generator));
  }
  if (outputs.empty()) return "no output of the model has a gradient";
  torch::autograd::grad(outputs, {run->anchor}, gradients, /*retain_graph=*/false,
                        /*create_graph=*/false, /*allow_unused=*/true);
  return "";
}

std::string Backpropagation::run(const Batch& batch, uint64_t seed, const Watch& watch) {
  try {
    return try_to_run(batch, seed, watch);
  } catch (const std::exception& error) {
    bool recurs = false;
    try {
      try_to_run(batch, seed,
                 [](size_t, const WeightUse&, Range) { return [](const at::Tensor&) {}; });
    } catch (const std::exception&) {
      recurs = true;
    }
    drop_pending_steps();
    // A failure that does not recur has some other cause, such as a signal.
    if (!recurs) throw;
    const std::string_view cause = first_line(error);
    return std::string(cause.substr(0, cause.find(" Hint: ")));  // The hint is Python code.
  }
}

}  // namespace torchsmash
