#include "torchsmash/torchscript/rewrites.h"

#include <torch/csrc/jit/ir/alias_analysis.h>
#include <torch/csrc/jit/ir/constants.h>

#include <algorithm>
#include <map>
#include <set>

#include "torchsmash/graph/op_table.h"

namespace torchsmash {
namespace {

namespace aten = c10::aten;

bool is_convolution(const jit::Node* node) {
  if (node->kind() == aten::conv2d) return true;
  if (node->kind() != aten::_convolution) return false;
  const std::optional<c10::IValue> stride = jit::toIValue(node->input(3));
  return stride && stride->toListRef().size() == 2;
}

/// Whether a node gives the same values for any layout of its inputs, and keeps that layout.
bool takes_any_layout(const jit::Node* node) {
  if (node->kind() == c10::prim::ListConstruct) {
    return std::ranges::all_of(node->output()->uses(), [&](const jit::Use& use) {
      return use.user->kind() == aten::cat && use.user->owningBlock() == node->owningBlock();
    });
  }
  return is_convolution(node) || op_info(out_of_place(node->kind().toQualString())).keeps_layout;
}

bool is_written_from(const jit::AliasDb& aliases, jit::Node* node, const jit::Value* value) {
  while (node->owningBlock()->owningNode() != nullptr) node = node->owningBlock()->owningNode();
  for (; node->kind() != c10::prim::Return; node = node->next()) {
    if (aliases.writesToAlias(node, {value})) return true;
  }
  return false;
}

bool has_channels_last_weight(const jit::Node* node) {
  const std::optional<c10::IValue> weight =
      is_convolution(node) ? jit::toIValue(node->input(1)) : std::nullopt;
  return weight && weight->toTensor().suggest_memory_format() != at::MemoryFormat::Contiguous;
}

/// The tensors that will be channels-last, each with the convolution at which that starts.
class Regions {
 public:
  explicit Regions(jit::Graph& graph) {
    for (jit::Node* node : graph.nodes()) {
      if (!takes_any_layout(node) || node->inputs().empty()) continue;
      // A result has the layout of the first operand, or of all that `cat` joins.
      const auto deciding =
          node->kind() == c10::prim::ListConstruct ? node->inputs() : node->inputs().slice(0, 1);
      const bool goes_on = std::ranges::all_of(
          deciding, [&](jit::Value* value) { return entries_.contains(value); });
      if (!goes_on && !is_convolution(node)) continue;
      nodes_.insert(node);
      has_gain_ = has_gain_ || (goes_on && is_convolution(node));
      if (node->kind() == aten::size || node->kind() == aten::dim) continue;
      entries_[node->output()] = goes_on ? entries_.at(node->input(0)) : node;
      values_.push_back(node->output());
    }
  }

  /// Whether any convolution leads to another.
  bool has_gain() const { return has_gain_; }
  const std::vector<jit::Value*>& values() const { return values_; }
  jit::Node* entry_of(jit::Value* value) const { return entries_.at(value); }

  std::vector<jit::Use> exits_of(const jit::Value* value) const {
    std::vector<jit::Use> exits = value->uses();
    std::erase_if(exits, [&](const jit::Use& use) { return nodes_.contains(use.user); });
    return exits;
  }

 private:
  std::set<jit::Node*> nodes_;
  std::map<jit::Value*, jit::Node*> entries_;
  std::vector<jit::Value*> values_;
  bool has_gain_ = false;
};

/// Makes a convolution's image channels-last, and returns whether it was so already.
jit::Value* enter(jit::Graph& graph, jit::Node* convolution) {
  const jit::WithInsertPoint before(convolution);
  jit::Value* const image = convolution->input(0);
  // Unlike a memory format, moving axes also takes an image that has no batch.
  jit::Value* const moved =
      graph.insert(aten::contiguous, {graph.insert(aten::movedim, {image, -3, -1})});
  convolution->replaceInput(0, graph.insert(aten::movedim, {moved, -1, -3}));
  return graph.insert(aten::eq, {graph.insert(aten::stride, {image, -3}), 1});
}

/// Gives a use the layout that it had before.
void leave(jit::Graph& graph, const jit::Use& use, jit::Value* was_channels_last) {
  jit::Value* const value = use.user->input(use.offset);
  jit::Node* const choice =
      graph.create(c10::prim::If, {was_channels_last})->insertBefore(use.user);
  choice->addBlock()->registerOutput(value);
  jit::Block* const otherwise = choice->addBlock();
  const jit::WithInsertPoint inside(otherwise);
  otherwise->registerOutput(graph.insert(aten::contiguous, {value}));
  use.user->replaceInput(use.offset, choice->output()->setType(c10::TensorType::get()));
}

}  // namespace

void keep_channels_last(const std::shared_ptr<jit::Graph>& graph) {
  const Regions regions(*graph);
  if (!regions.has_gain()) return;
  const jit::AliasDb aliases(graph);
  for (const jit::Value* value : regions.values()) {
    if (has_channels_last_weight(value->node())) return;
    for (const jit::Use& use : regions.exits_of(value)) {
      if (is_written_from(aliases, use.user, value)) return;
    }
  }
  std::map<jit::Node*, jit::Value*> was_channels_last;
  for (jit::Value* value : regions.values()) {
    jit::Node* const entry = regions.entry_of(value);
    if (entry == value->node()) was_channels_last[entry] = enter(*graph, entry);
    for (const jit::Use& use : regions.exits_of(value))
      leave(*graph, use, was_channels_last.at(entry));
  }
}

}  // namespace torchsmash
