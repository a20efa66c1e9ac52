#include "torchsmash/passes/structured/coupling.h"

#include <ATen/ATen.h>

#include <mutex>

#include "torchsmash/analysis/op_watcher.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/passes/structured/channel_rules.h"

namespace torchsmash {

std::vector<at::Tensor> Coupling::split(const Member& member, const at::Tensor& values) const {
  std::vector<at::Tensor> parts;
  int64_t first = 0;
  for (const auto [group, repeat] : member.spans) {
    parts.push_back(values.narrow(0, first, groups[group].size * repeat).view({-1, repeat}));
    first += parts.back().numel();
  }
  return parts;
}

at::Tensor Coupling::join(const Member& member, const std::vector<at::Tensor>& by_group) {
  std::vector<at::Tensor> parts;
  for (const auto [group, repeat] : member.spans)
    parts.push_back(by_group[group].repeat_interleave(repeat));
  return at::cat(parts);
}

Coupling trace_channels(const Model& model, const std::vector<Layer>& layers,
                        const std::vector<at::Tensor>& inputs) {
  ChannelGraph graph(layers);
  const InferenceScope scope(model);
  std::mutex mutex;
  c10::IValue output;
  watch_ops([&] { output = scope.run(inputs); }, is_followed_whole,
            [&](const OpCall& op) {
              const std::scoped_lock lock(mutex);
              follow(op, graph);
            });
  graph.block(output, kAreOutputs);
  return graph.finish();
}

}  // namespace torchsmash
