#include "torchsmash/model/gradients.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>

#include "torchsmash/base/fail.h"

namespace torchsmash {
namespace {

/// Backpropagates, and returns float32 gradients. In f16 a small `seed` would underflow, so loss
/// scaling raises it as far as nothing overflows.
std::vector<at::Tensor> backpropagate(const at::Tensor& output, const at::Tensor& seed,
                                      const std::vector<at::Tensor>& holders) {
  const auto is_f16 = [](const at::Tensor& x) { return x.scalar_type() == at::kHalf; };
  const auto is_finite = [](const at::Tensor& x) {
    return !x.defined() || x.isfinite().all().item<bool>();
  };
  const bool scales = is_f16(output) || std::ranges::any_of(holders, is_f16);
  constexpr int kTries = 4;
  double scale = scales ? 1 / seed.abs().max().clamp_min(1e-30).item<double>() : 1;
  for (int tries = 1;; ++tries, scale /= 64) {
    const bool is_last = !scales || tries == kTries;
    std::vector<at::Tensor> all = torch::autograd::grad(
        {output}, holders, {(scales ? seed * scale : seed).to(output.scalar_type())},
        /*retain_graph=*/!is_last, /*create_graph=*/false, /*allow_unused=*/true);
    for (at::Tensor& gradient : all) {
      if (!gradient.defined()) continue;
      gradient = gradient.to_dense().to(at::kFloat);
      if (scales) gradient = gradient / scale;
    }
    if (is_last || std::ranges::all_of(all, is_finite)) return all;
  }
}

}  // namespace

std::vector<at::Tensor> gradients_of(const Model& model, const InferenceScope& scope,
                                     const std::vector<at::Tensor>& inputs,
                                     const std::vector<const ModuleTensor*>& wanted,
                                     const LossGradient& loss) {
  if (c10::InferenceMode::is_enabled()) fail("gradients cannot be taken under InferenceMode");
  std::vector<at::Tensor> holders;
  std::vector<at::Tensor> frozen;
  const auto restore = c10::make_scope_exit([&] {
    for (const at::Tensor& holder : frozen) holder.set_requires_grad(false);
  });
  for (const ModuleTensor* entry : wanted) {
    for (const at::Tensor& holder : entry->holders) {
      if (holder.is_inference())
        fail("'{}' was made under InferenceMode, so it can have no gradient", entry->name());
      holders.push_back(holder);
      if (!holder.requires_grad()) frozen.push_back(holder.set_requires_grad(true));
    }
  }
  const at::Tensor output = [&] {
    const at::AutoGradMode recording(true);
    return select_output(model, scope.run(inputs));
  }();
  if (!output.requires_grad())
    fail("no gradient leads from the output of {} to its weights", model.name());
  std::vector<at::Tensor> all;
  try {
    all = backpropagate(output, loss(output.detach().to(at::kFloat)), holders);
  } catch (const c10::Error& error) {
    fail("{} cannot be differentiated: {}", model.name(), first_line(error));
  }
  std::vector<at::Tensor> sums(wanted.size());
  auto next = all.begin();
  for (size_t i = 0; i < wanted.size(); ++i) {
    for (const auto end = next + std::ssize(wanted[i]->holders); next != end; ++next) {
      if (next->defined()) sums[i] = sums[i].defined() ? sums[i] + *next : *next;
    }
  }
  return sums;
}

}  // namespace torchsmash
