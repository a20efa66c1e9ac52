#include "torchsmash/algorithms/channels_last.h"

#include <torch/csrc/jit/ir/alias_analysis.h>
#include <torch/csrc/jit/ir/constants.h>

#include <algorithm>
#include <set>
#include <string_view>

namespace torchsmash {
namespace {

namespace jit = torch::jit;
namespace aten = c10::aten;

bool is_convolution(const jit::Node* node) {
  if (node->kind() == aten::conv2d) return true;
  if (node->kind() != aten::_convolution) return false;
  const std::optional<c10::IValue> stride = jit::toIValue(node->input(3));
  return stride && stride->toListRef().size() == 2;
}

/// Whether a node gives the same values for any layout of its inputs, and keeps that layout.
bool takes_any_layout(const jit::Node* node) {
  static const std::set<std::string_view> names = {"adaptive_avg_pool2d",
                                                   "add",
                                                   "avg_pool2d",
                                                   "batch_norm",
                                                   "cat",
                                                   "dim",
                                                   "gelu",
                                                   "hardsigmoid",
                                                   "hardswish",
                                                   "hardtanh",
                                                   "leaky_relu",
                                                   "max_pool2d",
                                                   "mean",
                                                   "mul",
                                                   "relu",
                                                   "relu6",
                                                   "sigmoid",
                                                   "silu",
                                                   "size",
                                                   "upsample_nearest2d"};
  if (node->kind() == c10::prim::ListConstruct) {
    return std::ranges::all_of(node->output()->uses(), [&](const jit::Use& use) {
      return use.user->kind() == aten::cat && use.user->owningBlock() == node->owningBlock();
    });
  }
  std::string_view name = node->kind().toUnqualString();
  if (name.ends_with('_')) name.remove_suffix(1);
  return node->kind().is_aten() && (is_convolution(node) || names.contains(name));
}

bool is_written_from(const jit::AliasDb& aliases, jit::Node* node, const jit::Value* value) {
  while (node->owningBlock()->owningNode() != nullptr) node = node->owningBlock()->owningNode();
  for (; node->kind() != c10::prim::Return; node = node->next()) {
    if (aliases.writesToAlias(node, {value})) return true;
  }
  return false;
}

}  // namespace

void keep_channels_last(const std::shared_ptr<jit::Graph>& graph) {
  const jit::AliasDb aliases(graph);
  std::set<const jit::Value*> reached;
  const auto is_reached = [&](const jit::Value* value) { return reached.contains(value); };
  std::vector<jit::Node*> entries;
  std::vector<jit::Use> exits;
  for (jit::Node* node : graph->nodes()) {
    if (is_convolution(node) && !is_reached(node->input(0))) {
      entries.push_back(node);
    } else if (!takes_any_layout(node) || std::ranges::none_of(node->inputs(), is_reached)) {
      continue;
    }
    jit::Value* const output = node->output();
    if (node->kind() == aten::size || node->kind() == aten::dim) continue;
    reached.insert(output);
    for (const jit::Use& use : output->uses()) {
      if (use.user->owningBlock() == graph->block() && takes_any_layout(use.user)) continue;
      if (is_written_from(aliases, use.user, output)) return;
      exits.push_back(use);
    }
  }
  // A convolution that leads to no other has nothing to gain.
  if (std::ranges::count_if(reached, [](const jit::Value* value) {
        return is_convolution(value->node());
      }) == std::ssize(entries))
    return;
  for (const auto& [user, offset] : exits) {
    const jit::WithInsertPoint before(user);
    user->replaceInput(offset, graph->insert(aten::contiguous, {user->input(offset)}));
  }
  // Unlike a memory format, moving axes also takes an image that has no batch.
  for (jit::Node* convolution : entries) {
    const jit::WithInsertPoint before(convolution);
    jit::Value* const moved = graph->insert(aten::movedim, {convolution->input(0), -3, -1});
    convolution->replaceInput(
        0, graph->insert(aten::movedim, {graph->insert(aten::contiguous, {moved}), -1, -3}));
  }
}

}  // namespace torchsmash
