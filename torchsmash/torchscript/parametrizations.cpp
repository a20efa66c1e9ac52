#include "torchsmash/torchscript/rewrites.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <algorithm>
#include <map>
#include <set>

#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {
namespace {

/// An attribute of all modules of a class.
using Attribute = std::pair<const c10::Type*, std::string>;

Attribute attribute_of(const jit::Node& read) {
  return {read.input(0)->type().get(), read.s(c10::attr::name)};
}

bool reads_an_original(const jit::Value* value) {
  if (value->node()->kind() != c10::prim::GetAttr || value->type()->kind() != c10::TensorType::Kind)
    return false;
  const std::string& name = value->node()->s(c10::attr::name);
  return name == "original" || name == "original1" || name.ends_with("_orig") ||
         name.ends_with("_v");
}

/// Whether the value follows from the module's attributes alone.
bool is_static(const jit::Value* value, int depth = 0) {
  const jit::Node* node = value->node();
  if (node->kind() == c10::prim::Param) return value == value->owningGraph()->inputs()[0];
  const c10::FunctionSchema* schema = node->maybeSchema();
  const bool is_pure = node->kind().is_aten() && schema != nullptr && !schema->is_mutable() &&
                       !schema->is_vararg() && !node->isNondeterministic() &&
                       node->outputs().size() == 1;
  const bool is_plain = node->kind() == c10::prim::GetAttr || node->kind() == c10::prim::Constant ||
                        node->kind() == c10::prim::ListConstruct;
  constexpr int kLongestPath = 16;  // A longer one is the model's own work.
  return (is_pure || is_plain) && depth < kLongestPath &&
         std::ranges::all_of(
             node->inputs(), [&](const jit::Value* input) { return is_static(input, depth + 1); });
}

c10::IValue evaluate(const jit::Value* value, const jit::Module& self) {
  const jit::Node* node = value->node();
  if (node->kind() == c10::prim::Param) return self._ivalue();
  if (node->kind() == c10::prim::Constant) return jit::toIValue(value).value();
  jit::Stack stack;
  for (const jit::Value* input : node->inputs()) stack.push_back(evaluate(input, self));
  if (node->kind() == c10::prim::GetAttr)
    return stack[0].toObjectRef().getAttr(node->s(c10::attr::name));
  if (node->kind() == c10::prim::ListConstruct) {
    c10::impl::GenericList list(value->type()->containedType(0));
    for (const c10::IValue& item : stack) list.push_back(item);
    return list;
  }
  node->getOperation()(stack);
  return stack.at(0);
}

/// The op that gives a weight, and the read of the tensor that it is made of.
struct Fold {
  jit::Node* node;
  jit::Value* original;
  const ScriptClass* owner;
};

std::vector<Fold> find_folds(const std::vector<ScriptClass>& classes) {
  std::vector<Fold> folds;
  for (const ScriptClass& each : classes) {
    for (jit::GraphFunction* function : each.functions()) {
      jit::Graph& graph = *function->graph();
      if (each.type->hasAttribute("original") || each.type->hasAttribute("original1"))
        jit::Inline(graph);
      for (const c10::Symbol kind : {c10::aten::_weight_norm, c10::aten::mul, c10::aten::div}) {
        for (jit::Node* node : nodes_of(graph, kind)) {
          const c10::ArrayRef<jit::Value*> inputs = node->inputs();
          const auto original = std::ranges::find_if(inputs, reads_an_original);
          if (original != inputs.end() && node->owningGraph() == &graph &&
              is_static(node->output()))
            folds.push_back({node, *original, &each});
        }
      }
    }
  }
  return folds;
}

bool feeds_only(const jit::Value* value, const jit::Node* fold) {
  return std::ranges::all_of(value->uses(), [&](const jit::Use& use) {
    return use.user == fold || (use.user->outputs().size() == 1 && is_static(use.user->output()) &&
                                feeds_only(use.user->output(), fold));
  });
}

std::multimap<Attribute, jit::Node*> accesses_in(const std::vector<ScriptClass>& classes) {
  std::multimap<Attribute, jit::Node*> accesses;
  for (jit::GraphFunction* function : functions_of(classes)) {
    for (const c10::Symbol kind : {c10::prim::GetAttr, c10::prim::SetAttr}) {
      for (jit::Node* node : nodes_of(*function->graph(), kind))
        accesses.emplace(attribute_of(*node), node);
    }
  }
  return accesses;
}

/// For each module that holds the original, the weight. Empty unless all folds agree on one of the
/// original's shape and type.
std::map<c10::ivalue::Object*, at::Tensor> weights_of(const std::vector<Fold>& folds) {
  std::map<c10::ivalue::Object*, at::Tensor> weights;
  for (const Fold& fold : folds) {
    for (const jit::Module& self : fold.owner->instances) {
      const at::Tensor original = evaluate(fold.original, self).toTensor();
      if (original.dim() < 2 || is_packed(original)) return {};
      const at::Tensor weight = evaluate(fold.node->output(), self).toTensor().contiguous();
      const at::Tensor& first =
          weights
              .try_emplace(evaluate(fold.original->node()->input(), self).toObject().get(), weight)
              .first->second;
      if (weight.sizes() != original.sizes() || weight.dtype() != original.dtype() ||
          !weight.equal(first))
        return {};
      first.set_requires_grad(original.requires_grad());
    }
  }
  return weights;
}

}  // namespace

void fold_parametrizations(const jit::Module& root) {
  const at::NoGradGuard no_grad;
  const std::vector<ScriptClass> classes = classes_of(root);
  std::map<Attribute, std::vector<Fold>> by_original;
  for (const Fold& fold : find_folds(classes))
    by_original[attribute_of(*fold.original->node())].push_back(fold);
  if (by_original.empty()) return;
  const auto accesses = accesses_in(classes);
  std::set<std::shared_ptr<jit::Graph>> changed;
  std::vector<std::pair<c10::ivalue::Object*, std::string>> masks;
  for (const auto& [attribute, folds] : by_original) {
    const auto is_folded = [&](const auto& access) {
      return access.second->kind() == c10::prim::GetAttr &&
             std::ranges::any_of(folds, [&](const Fold& fold) {
               return feeds_only(access.second->output(), fold.node);
             });
    };
    const auto [first, end] = accesses.equal_range(attribute);
    if (!std::all_of(first, end, is_folded)) continue;
    const auto weights = weights_of(folds);
    if (weights.empty()) continue;
    const std::string& name = attribute.second;
    for (const auto& [module, weight] : weights) {
      module->setAttr(name, weight);
      if (name.ends_with("_orig"))
        masks.emplace_back(module, name.substr(0, name.rfind('_')) + "_mask");
    }
    for (const Fold& fold : folds) {
      fold.node->output()->replaceAllUsesWith(fold.original);
      changed.insert(fold.node->owningGraph()->shared_from_this());
    }
  }
  for (const std::shared_ptr<jit::Graph>& graph : changed) jit::EliminateDeadCode(graph);
  const auto remaining = accesses_in(classes);
  for (const auto& [module, name] : masks) {
    if (module->type()->hasAttribute(name) && module->getAttr(name).isTensor() &&
        !remaining.contains({module->type().get(), name}))
      module->setAttr(name, module->getAttr(name).toTensor().new_empty({0}));
  }
}

}  // namespace torchsmash
