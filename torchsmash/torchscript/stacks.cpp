#include "torchsmash/torchscript/rewrites.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/frontend/resolver.h>
#include <torch/csrc/jit/ir/ir.h>

#include <algorithm>
#include <map>

#include "torchsmash/torchscript/graph_uses.h"
#include "torchsmash/torchscript/slots.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

/// `matmul` of an input and a stack, with its broadcasting.
constexpr const char* kProductSource = R"(
def product(x: Tensor, matrices: List[Tensor]) -> Tensor:
    results: List[Tensor] = []
    for i in range(len(matrices)):
        own = x if x.dim() < 3 else x.select(-3, i if x.size(-3) > 1 else 0)
        results.append(torch.matmul(own, matrices[i]))
    return torch.stack(results, -3 if x.dim() > 1 else -2)
)";

/// Returns an axis argument for a 3-D tensor as 0 to 2, or nothing if it is not a constant.
std::optional<int64_t> axis_in(const jit::Node& node, size_t input) {
  const std::optional<c10::IValue> axis = jit::toIValue(node.input(input));
  return axis && axis->isInt() ? std::optional((axis->toInt() + 3) % 3) : std::nullopt;
}

bool transposes_each(const jit::Node& node) {
  if (node.kind() == c10::aten::permute)
    return jit::toIValue(node.input(1)) == c10::IValue(std::vector<int64_t>{0, 2, 1});
  return node.kind() == c10::aten::mT ||
         (node.kind() == c10::aten::transpose &&
          axis_in(node, 1).value_or(0) * axis_in(node, 2).value_or(0) == 2);
}

class Rewriter {
 public:
  explicit Rewriter(int64_t experts) : experts_(experts) {
    unit_.define(std::nullopt, kProductSource, jit::nativeResolver(), nullptr);
  }

  /// Makes the users of `stack` read `list`, which may be the same value with a new type.
  void rewrite_uses(jit::Value* stack, jit::Value* list) {
    jit::Graph& graph = *stack->owningGraph();
    for (const jit::Use& use : jit::use_list(stack->uses())) {
      jit::Node& user = *use.user;
      const jit::WithInsertPoint here(&user);
      if (use.offset == 0 && transposes_each(user)) {
        std::vector<jit::Value*> items(experts_);
        for (int64_t i = 0; i < experts_; ++i)
          items[i] = graph.insert(c10::aten::t, {graph.insert(c10::aten::__getitem__, {list, i})});
        rewrite_uses(user.output(),
                     graph.insertNode(graph.createList(c10::TensorType::get(), items))->output());
      } else if (jit::Value* result = result_from(list, use)) {
        user.output()->replaceAllUsesWith(result);
      } else {
        user.replaceInput(use.offset, graph.insert(c10::aten::stack, {list, 0}));
        continue;
      }
      user.destroy();
    }
  }

 private:
  /// Null if the use needs the matrices stacked again.
  jit::Value* result_from(jit::Value* list, const jit::Use& use) {
    jit::Node& user = *use.user;
    jit::Graph& graph = *user.owningGraph();
    const c10::Symbol kind = user.kind();
    if (use.offset == 0 && kind == c10::aten::select && axis_in(user, 1) == 0)
      return graph.insert(c10::aten::__getitem__, {list, user.input(2)});
    if (use.offset == 0 && kind == c10::aten::unbind && axis_in(user, 1) == 0)
      return graph.insert(c10::aten::list, {list});
    if (use.offset != 1 || (kind != c10::aten::bmm && kind != c10::aten::matmul) ||
        user.inputs().size() != 2 || user.input(0)->type()->kind() != c10::TensorType::Kind)
      return nullptr;
    return jit::insertGraph(graph, *jit::toGraphFunction(unit_.get_function("product")).graph(),
                            {user.input(0), list})[0];
  }

  int64_t experts_;
  jit::CompilationUnit unit_;
};

void split(const ScriptClass& owner, const std::string& name,
           const std::vector<ScriptClass>& classes) {
  Rewriter rewriter(owner.instances[0].attr(name).toTensor().size(0));
  std::vector<c10::List<at::Tensor>> lists;
  for (const jit::Module& module : owner.instances) {
    const at::Tensor stack = module.attr(name).toTensor();
    c10::List<at::Tensor>& list = lists.emplace_back();
    for (const at::Tensor& matrix : dense(stack).detach().unbind())
      list.push_back(matrix.clone(at::MemoryFormat::Contiguous));
    module._ivalue()->unsafeRemoveAttr(name);
  }
  owner.type->unsafeRemoveAttribute(name);
  owner.type->addAttribute(name, c10::ListType::ofTensors());
  for (size_t i = 0; i < lists.size(); ++i) owner.instances[i]._ivalue()->setAttr(name, lists[i]);
  for (jit::GraphFunction* function : functions_of(classes)) {
    for (jit::Node* read : nodes_of(*function->graph(), c10::prim::GetAttr)) {
      if (read->input()->type() != owner.type || read->s(c10::attr::name) != name) continue;
      rewriter.rewrite_uses(read->output(), read->output()->setType(c10::ListType::ofTensors()));
    }
  }
}

}  // namespace

void split_stacks(const jit::Module& root) {
  std::map<const c10::TensorImpl*, int> holders;
  for (const Slot& slot : slots_of(root)) {
    if (slot.tensor.is_floating_point() && may_be_stack(slot.tensor.sizes()) &&
        !is_packed(slot.tensor))
      ++holders[slot.tensor.unsafeGetTensorImpl()];
  }
  if (holders.empty()) return;
  const ModuleUses uses = find_uses(root);
  const std::set<const c10::TensorImpl*> pinned = pinned_tensors(root);
  const std::vector<ScriptClass> classes = classes_of(root);
  for (const ScriptClass& each : classes) {
    for (const Slot& slot : own_slots(each.instances[0])) {
      const auto holds_stack = [&](const jit::Module& module) {
        const at::Tensor tensor = module.attr(slot.attribute).toTensor();
        const c10::TensorImpl* key = tensor.unsafeGetTensorImpl();
        const auto use = uses.tensors.find(key);
        return holders[key] == 1 && !pinned.contains(key) &&
               tensor.size(0) == slot.tensor.size(0) && use != uses.tensors.end() &&
               use->second.is_stack && use->second.writing_op.empty();
      };
      if (each.type->getAttribute(slot.attribute)->kind() == c10::TensorType::Kind &&
          std::ranges::all_of(each.instances, holds_stack))
        split(each, slot.attribute, classes);
    }
  }
}

}  // namespace torchsmash
