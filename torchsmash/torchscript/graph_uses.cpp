#include "torchsmash/torchscript/graph_uses.h"

#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/constant_propagation.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <algorithm>
#include <unordered_map>

#include "torchsmash/torchscript/slots.h"

namespace torchsmash {
namespace {

/// What a value of a TorchScript graph may be.
struct Origin : Flow {
  std::vector<jit::Module> modules;
  std::vector<Origin> items;  ///< For a container whose items are known by their places.

  void merge(const Origin& other) {
    Flow::merge(other);
    std::ranges::copy(other.modules, std::back_inserter(modules));
  }
};

Origin origin_of(const c10::IValue& value) {
  Origin origin;
  if (value.isModule()) origin.modules.push_back(value.toModule());
  if (value.isTensor() && value.toTensor().defined())
    origin.views.push_back({value.toTensor().unsafeGetTensorImpl()});
  if (!value.isList()) return origin;
  for (const c10::IValue& item : value.toListRef())
    origin.merge(origin.items.emplace_back(origin_of(item)));
  return origin;
}

bool has_a_group_for_each_row(const jit::Node& node) {
  const c10::FunctionSchema* schema = node.maybeSchema();
  if (schema == nullptr || !schema->argumentIndexWithName("groups")) return false;
  const jit::Node* groups = node.namedInput("groups")->node();
  return groups->kind() == c10::aten::size && groups->inputs().size() == 2 &&
         groups->input(0) == node.input(1) && jit::toIValue(groups->input(1)) == c10::IValue(0);
}

/// Follows weights through one inlined method.
class Walker {
 public:
  explicit Walker(ModuleUses& uses) : uses_(uses) {}

  void run(const jit::Module& self, jit::GraphFunction& method, Scale of_inputs) {
    jit::Graph* const graph = inlined(*method.graph());
    origins_[graph->inputs()[0]].modules = {self};
    for (const jit::Value* input : graph->inputs().slice(1)) origins_[input].scale = of_inputs;
    walk(*graph->block());
    for (const WeightView& view : origins_[graph->outputs()[0]].views)
      uses_.tensors[view.weight].other_op = "return";
  }

 private:
  jit::Graph* inlined(jit::Graph& original) {
    std::shared_ptr<jit::Graph>& graph = graphs_.emplace_back(original.copy());
    jit::Inline(*graph);
    // This drops the branches of options that are off, such as the one in which max_norm writes.
    jit::ConstantPropagationImmutableTypes(graph);
    return graph.get();
  }

  void walk(jit::Block& block) {
    for (jit::Node* node : block.nodes()) {
      if (!follow_structure(*node)) follow_node(*node);
    }
  }

  void merge(at::ArrayRef<jit::Value*> to, at::ArrayRef<jit::Value*> from) {
    for (size_t i = 0; i < std::min(to.size(), from.size()); ++i) {
      if (to[i] != from[i]) origins_[to[i]].merge(origins_[from[i]]);
    }
  }

  void follow_attribute(jit::Node& node) {
    const std::string& name = node.s(c10::attr::name);
    for (const jit::Module& module : origins_[node.input(0)].modules) {
      if (!module.hasattr(name)) continue;
      const Origin held = origin_of(module.attr(name));
      if (node.kind() == c10::prim::SetAttr) {
        for (const WeightView& view : held.views)
          uses_.tensors[view.weight].writing_op = "an assignment";
        continue;
      }
      for (const WeightView& view : held.views) uses_.fetched.insert(view.weight);
      origins_[node.output()].merge(held);
      origins_[node.output()].items = held.items;
    }
  }

  /// The item at `index`, or any of them if that is not known.
  Origin item_of(jit::Value* container, std::optional<int64_t> index) {
    const Origin& all = origins_[container];
    if (index && *index >= 0 && *index < std::ssize(all.items)) return all.items[*index];
    return {{all.views, all.scale}, all.modules};
  }

  bool follow_structure(jit::Node& node) {
    const c10::Symbol kind = node.kind();
    if (kind == c10::prim::GetAttr || kind == c10::prim::SetAttr) {
      follow_attribute(node);
      return kind == c10::prim::GetAttr;
    }
    if (kind == c10::prim::Loop) {
      jit::Block& body = *node.blocks()[0];
      merge(body.inputs().slice(1), node.inputs().slice(2));
      walk(body);
      merge(node.outputs(), node.inputs().slice(2));
      merge(node.outputs(), body.outputs().slice(1));
    } else if (kind == c10::prim::fork) {
      jit::Graph& inner = *inlined(*node.g(c10::attr::Subgraph));
      merge(inner.inputs(), node.inputs());
      walk(*inner.block());
    } else if (!node.blocks().empty()) {
      for (jit::Block* block : node.blocks()) {
        walk(*block);
        merge(node.outputs(), block->outputs());
      }
    } else if (kind == c10::prim::ListConstruct || kind == c10::prim::TupleConstruct) {
      Origin& all = origins_[node.output()];
      for (jit::Value* item : node.inputs()) all.merge(all.items.emplace_back(origins_[item]));
    } else if (kind == c10::prim::ListUnpack || kind == c10::prim::TupleUnpack) {
      for (size_t i = 0; i < node.outputs().size(); ++i)
        origins_[node.output(i)] = item_of(node.input(), i);
    } else if (kind == c10::aten::__getitem__ || kind == c10::prim::TupleIndex) {
      const bool is_place = node.input(1)->type()->kind() == c10::IntType::Kind;
      origins_[node.output()] = item_of(
          node.input(0), is_place ? jit::constant_as<int64_t>(node.input(1)) : std::nullopt);
    } else if (kind == c10::prim::unchecked_cast || kind == c10::aten::_unwrap_optional ||
               (kind == c10::aten::list && node.input()->type()->kind() == c10::ListType::Kind)) {
      origins_[node.output()] = origins_[node.input()];
    } else {
      return false;
    }
    return true;
  }

  void follow_node(jit::Node& node) {
    const auto holds_tensor = [](const jit::Value* value) {
      return may_hold_tensor(value->type());
    };
    const Flow flow = follow_op(
        {.name = node.kind().toQualString(),
         .schema = node.maybeSchema(),
         .inputs = c10::fmap(node.inputs(),
                             [&](const jit::Value* input) -> Flow { return origins_[input]; }),
         .constant = [&](size_t input) { return jit::toIValue(node.input(input)); },
         .gives_only_numbers =
             !node.outputs().empty() && std::ranges::none_of(node.outputs(), holds_tensor),
         .has_group_for_each_row = has_a_group_for_each_row(node)},
        uses_);
    for (const jit::Value* output : node.outputs()) {
      origins_[output].Flow::merge({.views = flow.views});
      if (holds_tensor(output)) origins_[output].scale = flow.scale;
    }
  }

  ModuleUses& uses_;
  std::vector<std::shared_ptr<jit::Graph>> graphs_;
  std::unordered_map<const jit::Value*, Origin> origins_;
};

}  // namespace

ModuleUses find_uses(const jit::Module& root) {
  ModuleUses uses;
  const auto is_unread = [&](const Slot& slot) {
    return slot.tensor.dim() >= 2 && !uses.tensors.contains(slot.tensor.unsafeGetTensorImpl());
  };
  for (const ScriptClass& each : classes_of(root)) {
    for (const jit::Module& module : each.instances) {
      // A submodule's methods can be called from outside too.
      if (module._ivalue() != root._ivalue() && !has_hooks(module) &&
          std::ranges::none_of(own_slots(module), is_unread))
        continue;
      const Scale of_inputs = module._ivalue() == root._ivalue() ? Scale::kRaw : Scale::kLearned;
      for (jit::GraphFunction* function : each.functions())
        Walker(uses).run(module, *function, of_inputs);
    }
  }
  return uses;
}

}  // namespace torchsmash
