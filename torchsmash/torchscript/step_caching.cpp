// DeepCache (Ma et al. 2023) as a rewrite in stock TorchScript. The method gets two bodies: the
// whole one, which stores the chosen blocks' outputs, and one with only what is left to do given
// those.
#include "torchsmash/torchscript/rewrites.h"

#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/passes/lower_tuples.h>
#include <torch/csrc/jit/passes/remove_exceptions.h>

#include <set>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/graph/cached_steps.h"
#include "torchsmash/torchscript/step_state.h"

namespace torchsmash {
namespace {

using Paths = std::set<std::string>;

constexpr const char* kMethods = R"(
def reset_step_cache(self) -> None:
  self.step_cache_age = 0
  empty: List[Tensor] = []
  self.step_cache_values = empty

def set_step_cache_interval(self, interval: int) -> None:
  assert interval >= 1, "the interval of a step cache must be 1 or more"
  self.step_cache_interval = interval
  self.step_cache_age = 0

def step_cache_add(self, tensors: List[Tensor], x: Optional[Tensor]) -> None:
  if x is not None:
    tensors.append(x)

def step_cache_serves(self, inputs: List[Tensor]) -> bool:
  shapes: List[int] = []
  for x in inputs:
    shapes.append(x.dim())
    shapes.extend(x.size())
  age = self.step_cache_age
  serves = age > 0 and age < self.step_cache_interval and shapes == self.step_cache_shapes
  self.step_cache_age = age + 1 if serves else 0
  self.step_cache_shapes = shapes
  return serves

def step_cache_store(self, values: List[Tensor]) -> None:
  self.step_cache_values = values
  self.step_cache_age = 1
)";

Paths chosen_blocks(const jit::Module& root, const TargetModules& targets) {
  std::vector<std::string> paths;
  for (const auto& [path, module] : root.named_modules()) {
    if (!path.empty() && !module.get_methods().empty()) paths.push_back(path);
  }
  return choose_blocks(paths, targets);
}

/// The path of the module that `value` reads from the root; nothing if it is picked at run time.
std::optional<std::string> path_of(const jit::Value* value) {
  if (value == value->owningGraph()->inputs()[0]) return "";
  if (value->node()->kind() != c10::prim::GetAttr) return std::nullopt;
  const std::optional<std::string> parent = path_of(value->node()->input());
  if (!parent) return std::nullopt;
  return *parent + (parent->empty() ? "" : ".") + value->node()->s(c10::attr::name);
}

/// Inlines the modules that hold chosen blocks, and returns the calls of the outermost blocks.
std::vector<jit::Node*> expose_calls(jit::Graph& graph, const Paths& chosen) {
  std::vector<jit::Node*> exposed;
  for (bool changed = true; std::exchange(changed, false);) {
    exposed.clear();
    for (jit::Node* call : nodes_of(graph, c10::prim::CallMethod)) {
      const std::optional<std::string> path = path_of(call->input(0));
      if (!path || call->owningGraph() != &graph) continue;
      const auto is_inside = [&](const std::string& block) {
        return path->empty() || block.starts_with(*path + '.');
      };
      if (chosen.contains(*path)) {
        if (call->owningBlock() != graph.block())
          fail(
              "step_cache cannot reuse '{}', which is called inside an if or a loop; trace the "
              "model, or choose a block around it",
              *path);
        exposed.push_back(call);
      } else if (std::ranges::any_of(chosen, is_inside)) {
        const auto& type = call->input(0)->type()->expectRef<c10::ClassType>();
        jit::inlineCallTo(call, &jit::toGraphFunction(type.getMethod(call->s(c10::attr::name))),
                          /*use_graph=*/false);
        changed = true;
      }
    }
  }
  return exposed;
}

void check_all_are_called(jit::Graph& graph, const Paths& chosen, const TargetModules& targets) {
  const std::vector<jit::Node*> calls = expose_calls(graph, chosen);
  for (const std::string& glob : targets.include) {
    const auto is_reused = [&](const std::string& block) {
      return matches_glob(glob, block) && std::ranges::any_of(calls, [&](const jit::Node* call) {
               return (block + '.').starts_with(*path_of(call->input(0)) + '.');
             });
    };
    if (std::ranges::none_of(chosen, is_reused))
      fail("step_cache cannot reuse {:?}: the method calls no such block", glob);
  }
}

void unpack_tensors(jit::Value* value, std::vector<jit::Value*>& tensors) {
  if (value->type()->kind() != c10::TupleType::Kind) return tensors.push_back(value);
  jit::Graph& graph = *value->owningGraph();
  for (jit::Value* item : graph.insertNode(graph.createTupleUnpack(value))->outputs())
    unpack_tensors(item, tensors);
}

/// A value of `type` whose tensors are new inputs of the graph.
jit::Value* from_inputs(jit::Graph& graph, const c10::TypePtr& type, const std::string& block) {
  if (type->kind() == c10::TensorType::Kind)
    return graph.addInput()->setType(c10::TensorType::get());
  const auto tuple = type->cast<c10::TupleType>();
  if (tuple == nullptr)
    fail("step_cache stores tensors and tuples of them, and '{}' returns {}", block,
         type->repr_str());
  std::vector<jit::Value*> items;
  for (const c10::TypePtr& item : tuple->elements())
    items.push_back(from_inputs(graph, item, block));
  return graph.insertNode(graph.createTuple(items, tuple->name() ? tuple : nullptr))->output();
}

/// Builds the graph for a cache hit. Its inputs are those of `whole`, and then each tensor that the
/// blocks return.
std::shared_ptr<jit::Graph> remaining_work(jit::Graph& whole, const Paths& chosen) {
  std::shared_ptr<jit::Graph> graph = whole.copy();
  for (jit::Node* call : expose_calls(*graph, chosen)) {
    const jit::WithInsertPoint here(call->next());
    call->output()->replaceAllUsesWith(
        from_inputs(*graph, call->output()->type(), *path_of(call->input(0))));
  }
  // The calls stay until now, so that what a block does to its arguments is still done.
  jit::Inline(*graph);
  // A batch norm that might be training could not be skipped, as it would write its statistics.
  for (jit::Node* read : nodes_of(*graph, c10::prim::GetAttr)) {
    if (read->s(c10::attr::name) != "training") continue;
    const jit::WithInsertPoint here(read);
    read->output()->replaceAllUsesWith(read->owningGraph()->insertConstant(false));
  }
  // Checks of shapes would keep the skipped work alive, and these shapes have passed them.
  jit::EliminateExceptions(graph);
  jit::LowerSimpleTuples(graph);
  jit::EliminateDeadCode(graph);
  return graph;
}

/// Both sides get a copy, since the model may change a block's output in place.
jit::Value* copy_of(jit::Value* tensor) {
  jit::Graph& graph = *tensor->owningGraph();
  return graph.insert(c10::aten::clone, {graph.insert(c10::aten::detach, {tensor})});
}

/// Makes `whole` also return the blocks' tensors that `rest` reads, and drops the others from
/// `rest`.
void connect(jit::Graph& whole, jit::Graph& rest, const Paths& chosen) {
  size_t input = whole.inputs().size();
  for (jit::Node* call : expose_calls(whole, chosen)) {
    const jit::WithInsertPoint here(call->next());
    std::vector<jit::Value*> tensors;
    unpack_tensors(call->output(), tensors);
    for (jit::Value* tensor : tensors) {
      if (!rest.inputs()[input]->hasUses()) {
        rest.eraseInput(input);
        continue;
      }
      whole.registerOutput(copy_of(tensor));
      ++input;
    }
  }
}

jit::Value* list_of(jit::Graph& graph, at::ArrayRef<jit::Value*> tensors) {
  return graph.insertNode(graph.createList(c10::TensorType::get(), tensors))->output();
}

jit::Value* call_method(jit::Graph& graph, const char* method, std::vector<jit::Value*> arguments,
                        const c10::TypePtr& result) {
  arguments.insert(arguments.begin(), graph.inputs()[0]);
  jit::Node* call = graph.create(c10::prim::CallMethod, arguments)->s_(c10::attr::name, method);
  return graph.insertNode(call)->output()->setType(result);
}

/// Adds the tensors in an argument, whatever holds them, to the list `tensors`.
void list_tensors(jit::Value* argument, jit::Value* tensors) {
  jit::Graph& graph = *argument->owningGraph();
  std::vector<jit::Value*> items;
  unpack_tensors(argument, items);
  for (jit::Value* item : items) {
    if (item->type()->kind() == c10::DictType::Kind) item = graph.insert(c10::aten::values, {item});
    if (item->type()->isSubtypeOf(*c10::ListType::ofTensors()))
      graph.insert(c10::Symbol::aten("extend"), {tensors, item});
    if (item->type()->isSubtypeOf(*c10::OptionalType::ofTensor()))
      call_method(graph, "step_cache_add", {tensors, item}, c10::NoneType::get());
  }
}

/// Replaces the body of `graph` by a choice between the two.
void assemble(jit::Graph& graph, jit::Graph& whole, jit::Graph& rest) {
  const c10::TypePtr type = c10::unshapedType(graph.outputs()[0]->type());
  graph.eraseOutput(0);
  while (graph.return_node()->prev() != graph.param_node()) graph.return_node()->prev()->destroy();
  const jit::WithInsertPoint at_end(graph.block());
  std::vector<jit::Value*> inputs = graph.inputs().vec();
  jit::Value* tensors = list_of(graph, {});
  for (jit::Value* input : inputs) list_tensors(input, tensors);
  jit::Value* serves = call_method(graph, "step_cache_serves", {tensors}, c10::BoolType::get());
  jit::Node* choice = graph.insertNode(graph.create(c10::prim::If, {serves}));
  jit::Block* reusing = choice->addBlock();
  jit::Block* storing = choice->addBlock();

  graph.setInsertPoint(storing);
  const std::vector<jit::Value*> outputs = jit::insertGraph(graph, whole, inputs);
  call_method(graph, "step_cache_store", {list_of(graph, at::ArrayRef(outputs).slice(1))},
              c10::NoneType::get());
  storing->registerOutput(outputs[0]);

  graph.setInsertPoint(reusing);
  jit::Value* stored = graph.insertGetAttr(inputs[0], kStepValues);
  for (int64_t i = 0; i + 1 < std::ssize(outputs); ++i)
    inputs.push_back(copy_of(graph.insert(c10::aten::__getitem__, {stored, i})));
  reusing->registerOutput(jit::insertGraph(graph, rest, inputs)[0]);
  graph.registerOutput(choice->output()->setType(type));
}

}  // namespace

jit::Module add_step_cache(const jit::Module& copy, const std::string& method,
                           const TargetModules& targets, int64_t interval) {
  if (copy.hasattr(kStepInterval))
    fail(
        "the model has a step cache already; its method set_step_cache_interval changes the "
        "interval");
  const std::optional<jit::Method> found = copy.find_method(method.empty() ? "forward" : method);
  if (!found) fail("step_cache needs the name of the method, as the module has no forward");

  const Paths chosen = chosen_blocks(copy, targets);
  const std::shared_ptr<jit::Graph> whole = found->graph()->copy();
  check_all_are_called(*whole, chosen, targets);
  const std::shared_ptr<jit::Graph> rest = remaining_work(*whole, chosen);
  connect(*whole, *rest, chosen);

  jit::Module module = copy;
  module.register_attribute(kStepInterval, c10::IntType::get(), interval);
  module.register_attribute(kStepAge, c10::IntType::get(), 0);
  module.register_attribute(kStepShapes, c10::ListType::ofInts(), c10::List<int64_t>());
  module.register_attribute(kStepValues, c10::ListType::ofTensors(), c10::List<at::Tensor>());
  module.define(kMethods);
  assemble(*found->graph(), *whole, *rest);
  jit::toGraphFunction(found->function()).clear_optimized_graphs();
  return module;
}

}  // namespace torchsmash
