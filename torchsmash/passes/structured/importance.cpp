#include "torchsmash/passes/structured/importance.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>

#include "torchsmash/model/gradients.h"
#include "torchsmash/model/logits.h"
#include "torchsmash/model/padding.h"
#include "torchsmash/model/scoped_float32.h"

namespace torchsmash {
namespace {

using Scores = std::vector<at::Tensor>;

Scores no_scores(const Coupling& coupling) {
  return c10::fmap(coupling.groups,
                   [](const ChannelGroup& group) { return at::zeros({group.size}, at::kFloat); });
}

bool has_free_group(const Coupling& coupling, const Member& member) {
  return std::ranges::any_of(member.spans, [&](const ChannelSpan& span) {
    return coupling.groups[span.group].obstacle.empty();
  });
}

/// Adds each channel's sum of `values`, which have the shape of the member's tensor.
void add_sums(const Coupling& coupling, const Member& member, const at::Tensor& values,
              bool is_relative, Scores& scores) {
  const at::Tensor sums =
      values.movedim(member.axis, 0).reshape({values.size(member.axis), -1}).sum(1).cpu();
  int64_t first = 0;
  for (const auto [group, repeat] : member.spans) {
    const int64_t count = coupling.groups[group].size * repeat;
    const at::Tensor own = sums.narrow(0, first, count).view({-1, repeat}).sum(1);
    first += count;
    scores[group] += is_relative ? own / own.mean().clamp_min(1e-30) : own;
  }
}

}  // namespace

Scores magnitude_importance(const std::vector<Layer>& layers, const Coupling& coupling) {
  Scores made = no_scores(coupling);
  Scores read = no_scores(coupling);
  for (const Member& member : coupling.members) {
    const Layer& layer = layers[member.layer];
    const bool is_weight =
        member.part != Member::Part::kFollower || layer.name().ends_with("weight");
    if (!is_weight || !has_free_group(coupling, member)) continue;
    add_sums(coupling, member, layer.tensor().to(at::kFloat).square(), /*is_relative=*/true,
             member.part == Member::Part::kConsumer ? read : made);
  }
  for (size_t group = 0; group < made.size(); ++group) made[group] *= read[group];
  return made;
}

Scores taylor_importance(const Model& model, const std::vector<Layer>& layers,
                         const Coupling& coupling, const DataModule& data,
                         const ProgressCallback& progress) {
  std::vector<const Member*> consumers;
  std::vector<const ModuleTensor*> wanted;
  for (const Member& member : coupling.members) {
    if (member.part != Member::Part::kConsumer || !has_free_group(coupling, member)) continue;
    consumers.push_back(&member);
    wanted.push_back(&layers[member.layer]);
  }
  const std::optional<int64_t> class_axis = find_class_axis(model, data.batch(0), layers);
  const at::Generator generator = at::detail::createCPUGenerator(0);
  Padding padding;
  const auto loss = [&](const at::Tensor& output) {
    if (!class_axis)
      return padding.cleared(at::randn(output.sizes(), generator, at::kFloat).to(output.device()));
    const at::Tensor scores = output.movedim(*class_axis, -1);
    const at::Tensor chances =
        scores.softmax(-1).nan_to_num(1).reshape({-1, scores.size(-1)}).cpu();
    const at::Tensor labels = chances.multinomial(1, /*replacement=*/true, generator);
    chances.scatter_(1, labels, chances.gather(1, labels) - 1);
    return padding.cleared(chances.view(scores.sizes()))
        .movedim(-1, *class_axis)
        .to(output.device());
  };
  const ScopedFloat32 as_float32(model, data.batch(0).inputs);
  const InferenceScope scope(model);
  Scores scores = no_scores(coupling);
  for (int64_t batch = 0; batch < data.size(); ++batch) {
    const Batch given = data.batch(batch);
    padding = Padding(model, given);
    const std::vector<at::Tensor> gradients =
        gradients_of(model, scope, given.inputs, wanted, loss);
    Scores changes = no_scores(coupling);
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (gradients[i].defined())
        add_sums(coupling, *consumers[i], gradients[i] * wanted[i]->tensor(), /*is_relative=*/false,
                 changes);
    }
    for (size_t group = 0; group < scores.size(); ++group)
      scores[group] += changes[group].square().nan_to_num(0, 0, 0);
    if (progress) progress({.stage = "Scoring channels", .done = batch + 1, .total = data.size()});
  }
  return scores;
}

}  // namespace torchsmash
