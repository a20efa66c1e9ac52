#include "torchsmash/torchscript/graphs.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace torchsmash {
namespace {

void collect(jit::Block& block, c10::Symbol kind, std::vector<jit::Node*>& found) {
  for (jit::Node* node : block.nodes()) {
    if (node->kind() == kind) found.push_back(node);
    for (jit::Block* inner : node->blocks()) collect(*inner, kind, found);
    if (node->hasAttribute(c10::attr::Subgraph))
      collect(*node->g(c10::attr::Subgraph)->block(), kind, found);
  }
}

void inline_functions_of_modules(jit::Graph& graph) {
  const auto takes_module = [](const jit::Node* call) {
    return std::ranges::any_of(call->inputs(),
                               [](const jit::Value* input) { return input->type()->is_module(); });
  };
  for (bool changed = true; std::exchange(changed, false);) {
    for (jit::Node* call : nodes_of(graph, c10::prim::CallFunction)) {
      if (!takes_module(call)) continue;
      jit::Function* function = call->input(0)->type()->expectRef<c10::FunctionType>().function();
      call->removeInput(0);
      jit::inlineCallTo(call, &jit::toGraphFunction(*function), /*use_graph=*/false);
      changed = true;
    }
  }
}

class Copier {
 public:
  explicit Copier(const jit::Module& root) {
    const std::vector<ScriptClass> classes = classes_of(root);
    // Graphs call functions, and name classes, that stay in the units that they came from.
    std::set<std::shared_ptr<jit::CompilationUnit>> origins;
    for (const ScriptClass& each : classes) origins.insert(each.type->compilation_unit());
    unit_ = {new jit::CompilationUnit, [origins](jit::CompilationUnit* unit) { delete unit; }};
    for (const ScriptClass& each : classes) {
      const auto type =
          c10::ClassType::create(unit_->mangle(*each.type->name()), unit_, /*is_module=*/true);
      unit_->register_type(types_[each.type.get()] = type);
    }
    for (const ScriptClass& each : classes) fill(*each.type, *types_.at(each.type.get()));
  }

  jit::Module copy(const jit::Module& from) {
    const auto known = modules_.find(from._ivalue().get());
    if (known != modules_.end()) return known->second;
    jit::Module to(unit_, types_.at(from.type().get()));
    modules_.emplace(from._ivalue().get(), to);
    for (size_t slot = 0; slot < from.type()->numAttributes(); ++slot) {
      const c10::IValue& value = from._ivalue()->getSlot(slot);
      to._ivalue()->setSlot(
          slot, value.isModule() ? c10::IValue(copy(value.toModule())._ivalue()) : value);
    }
    return to;
  }

 private:
  c10::TypePtr remap(const c10::TypePtr& type) const {
    const auto found = types_.find(type.get());
    return found == types_.end() ? type : found->second;
  }

  jit::Function* copy(jit::Function& from, const c10::ClassType& owner) {
    const c10::QualifiedName name(*owner.name(), from.name());
    if (jit::Function* known = unit_->find_function(name)) return known;
    const auto to_new = [this](const c10::TypePtr& type) { return remap(type); };
    const std::shared_ptr<jit::Graph> graph = jit::toGraphFunction(from).graph()->copy();
    inline_functions_of_modules(*graph);
    graph->remapTypes(to_new);
    return &unit_->create_function(name, graph)
                ->setSchema(from.getSchema().cloneWithRemappedTypes(to_new));
  }

  void fill(const c10::ClassType& from, c10::ClassType& to) {
    for (size_t slot = 0; slot < from.numAttributes(); ++slot) {
      to.addAttribute(from.getAttributeName(slot), remap(from.getAttribute(slot)),
                      from.is_parameter(slot), from.is_buffer(slot));
    }
    for (size_t i = 0; i < from.numConstants(); ++i)
      to.addConstant(from.getConstantName(i), from.getConstant(i));
    for (jit::Function* method : from.methods()) to.addMethod(copy(*method, to));
    for (jit::Function* hook : from.getForwardPreHooks()) to.addForwardPreHook(copy(*hook, to));
    for (jit::Function* hook : from.getForwardHooks()) to.addForwardHook(copy(*hook, to));
  }

  std::shared_ptr<jit::CompilationUnit> unit_;
  std::map<const c10::Type*, c10::ClassTypePtr> types_;
  std::map<const c10::ivalue::Object*, jit::Module> modules_;
};

}  // namespace

std::vector<jit::Node*> nodes_of(jit::Graph& graph, c10::Symbol kind) {
  std::vector<jit::Node*> found;
  collect(*graph.block(), kind, found);
  return found;
}

std::vector<jit::GraphFunction*> ScriptClass::functions() const {
  std::vector<jit::GraphFunction*> all;
  for (const auto* list :
       {&type->methods(), &type->getForwardPreHooks(), &type->getForwardHooks()}) {
    for (jit::Function* function : *list) {
      function->ensure_defined();
      if (std::ranges::count(all, function) == 0) all.push_back(&jit::toGraphFunction(*function));
    }
  }
  return all;
}

std::vector<ScriptClass> classes_of(const jit::Module& root) {
  std::vector<ScriptClass> classes;
  std::map<const c10::ClassType*, size_t> index;
  std::set<const c10::ivalue::Object*> seen;
  for (const jit::Module& module : root.modules()) {
    if (!seen.insert(module._ivalue().get()).second) continue;
    const auto [place, is_new] = index.emplace(module.type().get(), classes.size());
    if (is_new) classes.push_back({module.type()});
    classes[place->second].instances.push_back(module);
  }
  return classes;
}

std::vector<jit::GraphFunction*> functions_of(const std::vector<ScriptClass>& classes) {
  std::vector<jit::GraphFunction*> all;
  for (const ScriptClass& each : classes)
    std::ranges::copy(each.functions(), std::back_inserter(all));
  return all;
}

bool has_hooks(const jit::Module& module) {
  return !module.type()->getForwardHooks().empty() || !module.type()->getForwardPreHooks().empty();
}

jit::Module copy_structure(const jit::Module& root) { return Copier(root).copy(root); }

void replace_contents(const jit::Module& target, const jit::Module& source) {
  *target._ivalue() = *source._ivalue();
}

void run_unoptimized(const jit::Module& root) {
  for (jit::GraphFunction* function : functions_of(classes_of(root))) {
    function->_set_initial_executor_execution_mode(jit::ExecutorExecutionMode::SIMPLE);
  }
}

void set_eval_mode(const jit::Module& root) {
  for (jit::Module module : root.modules()) {
    if (module.type()->hasAttribute("training")) module.setattr("training", false);
  }
}

}  // namespace torchsmash
