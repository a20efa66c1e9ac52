#include "torchsmash/torchscript/rewrites.h"

#include <c10/util/StringUtil.h>
#include <torch/csrc/jit/ir/constants.h>

#include <algorithm>
#include <map>

#include "torchsmash/base/fail.h"
#include "torchsmash/torchscript/slots.h"

namespace torchsmash {
namespace {

using Path = std::vector<std::string>;

bool is_lifted(const c10::IValue& value) {
  if (!value.isTensor()) return false;
  const at::Tensor& tensor = value.toTensor();
  return tensor.defined() && tensor.is_floating_point() && tensor.layout() == at::kStrided &&
         tensor.numel() > 1;
}

/// Freezing calls a constant "self.conv.weight", and adds suffixes as it folds other layers in.
Path path_in(std::string_view debug_name) {
  if (!debug_name.starts_with("self.")) return {};
  const std::string_view name = debug_name.substr(5, debug_name.find("_fused_") - 5);
  const auto atoms = c10::split(name, '.');
  return {atoms.begin(), atoms.end()};
}

/// A fork's graph has no `self`, so its tensors become arguments, and constants of the graph
/// outside.
void hoist_from_forks(jit::Graph& graph) {
  std::vector<jit::Node*> forks = nodes_of(graph, c10::prim::fork);
  std::ranges::reverse(forks);  // Inner ones first.
  for (jit::Node* fork : forks) {
    jit::Graph& inner = *fork->g(c10::attr::Subgraph);
    for (jit::Node* constant : nodes_of(inner, c10::prim::Constant)) {
      if (constant->output()->type()->kind() != c10::TensorType::Kind ||
          !is_lifted(*jit::toIValue(constant->output())))
        continue;
      const jit::WithInsertPoint here(fork);
      fork->addInput(fork->owningGraph()
                         ->insertConstant(*jit::toIValue(constant->output()))
                         ->copyMetadata(constant->output()));
      constant->output()->replaceAllUsesWith(inner.addInput()->setType(c10::TensorType::get()));
      constant->destroy();
    }
  }
}

class Lifter {
 public:
  explicit Lifter(const ScriptClass& owner) : owner_(owner) {}

  void lift(jit::Node& constant) {
    const std::optional<c10::IValue> value = jit::toIValue(constant.output());
    const bool is_list =
        value && value->isList() && std::ranges::any_of(value->toListRef(), is_lifted);
    if (!value || !(is_list || is_lifted(*value))) return;
    jit::Graph& graph = *constant.owningGraph();
    const std::string name = constant.output()->debugNameBase();
    // A read beside each use keeps few decoded weights alive at once.
    for (const jit::Use& use : jit::use_list(constant.output()->uses())) {
      const jit::WithInsertPoint here(use.user);
      if (!is_list) {
        use.user->replaceInput(use.offset, read(graph, *value, name));
        continue;
      }
      std::vector<jit::Value*> items;
      for (const c10::IValue& item : value->toListRef()) {
        items.push_back(is_lifted(item) ? read(graph, item, "") : graph.insertConstant(item));
      }
      use.user->replaceInput(
          use.offset,
          graph.insertNode(graph.createList(value->toList().elementType(), items))->output());
    }
    constant.destroy();
  }

 private:
  jit::Value* read(jit::Graph& graph, const c10::IValue& tensor, const std::string& debug_name) {
    Path& path = paths_[tensor.toTensor().unsafeGetTensorImpl()];
    if (path.empty()) path = store(tensor.toTensor(), path_in(debug_name));
    jit::Value* value = graph.inputs()[0];
    for (const std::string& atom : path) value = graph.insertGetAttr(value, atom);
    return value;
  }

  /// The module at `path`, less its last name, made if need be. Nothing if the path is taken.
  std::optional<jit::Module> container_for(const Path& path) {
    if (path.empty() || owner_.instances.size() > 1) return std::nullopt;
    jit::Module module = owner_.instances[0];
    for (const std::string& atom : std::span(path).first(path.size() - 1)) {
      if (!module.hasattr(atom)) {
        const jit::Module child("__torch__.torchsmash.Weights",
                                module._ivalue()->compilation_unit(), /*shouldMangle=*/true);
        module.register_module(atom, child);
        containers_.push_back(child._ivalue().get());
      }
      if (!module.attr(atom).isModule()) return std::nullopt;
      module = module.attr(atom).toModule();
      // Another module's class may have further instances, which would lack the parameter.
      if (std::ranges::count(containers_, module._ivalue().get()) == 0) return std::nullopt;
    }
    return module.hasattr(path.back()) ? std::nullopt : std::optional(module);
  }

  Path store(const at::Tensor& tensor, Path path) {
    if (std::optional<jit::Module> container = container_for(path)) {
      container->register_parameter(path.back(), tensor, /*is_buffer=*/false);
      return path;
    }
    std::string name;
    do {
      name = fmt::format("constant_{}", unnamed_++);
    } while (owner_.type->hasAttribute(name));
    // LibTorch's work on a class grows with the square of its attributes, so many are spread out.
    constexpr int kMaxInRoot = 64;
    constexpr int kInHolder = 16;
    Path held = {fmt::format("{}{}", kConstantsHolder, unnamed_ / kInHolder), name};
    if (std::optional<jit::Module> holder =
            unnamed_ > kMaxInRoot ? container_for(held) : std::nullopt) {
      holder->register_parameter(name, tensor, /*is_buffer=*/false);
      return held;
    }
    for (jit::Module instance : owner_.instances)
      instance.register_parameter(name, tensor, /*is_buffer=*/false);
    return {name};
  }

  const ScriptClass& owner_;
  std::map<const c10::TensorImpl*, Path> paths_;
  std::vector<const c10::ivalue::Object*> containers_;
  int unnamed_ = 0;
};

bool is_other_than(c10::Device device, const std::optional<c10::IValue>& value) {
  return value && value->isDevice() && value->toDevice().type() != device.type() &&
         !value->toDevice().is_meta();
}

/// Replaces the other devices that graphs and attributes name. Returns whether there were any.
bool name_only(c10::Device device, const jit::Module& root,
               const std::vector<jit::GraphFunction*>& functions) {
  bool found = false;
  for (jit::GraphFunction* function : functions) {
    function->clear_optimized_graphs();
    jit::Graph& graph = *function->graph();
    const auto replace = [&](jit::Node* node) {
      const jit::WithInsertPoint here(node);
      node->output()->replaceAllUsesWith(node->owningGraph()->insertConstant(device));
      node->destroy();
      found = true;
    };
    for (jit::Node* node : nodes_of(graph, c10::prim::Constant)) {
      if (node->output()->type()->kind() == c10::DeviceObjType::Kind &&
          is_other_than(device, jit::toIValue(node->output())))
        replace(node);
    }
    for (jit::Node* node : nodes_of(graph, c10::aten::device)) {
      const auto name = jit::constant_as<std::string>(node->input(0));
      if (name && is_other_than(device, c10::IValue(c10::Device(*name)))) replace(node);
    }
  }
  for (const jit::Module& module : root.modules()) {
    for (size_t slot = 0; slot < module.type()->numAttributes(); ++slot) {
      if (!is_other_than(device, module._ivalue()->getSlot(slot))) continue;
      module._ivalue()->setSlot(slot, device);
      found = true;
    }
  }
  return found;
}

}  // namespace

void lift_constants(const jit::Module& root) {
  for (const ScriptClass& each : classes_of(root)) {
    Lifter lifter(each);
    for (jit::GraphFunction* function : each.functions()) {
      jit::Graph& graph = *function->graph();
      hoist_from_forks(graph);
      for (jit::Node* constant : nodes_of(graph, c10::prim::Constant)) {
        const bool is_function = constant->output()->type()->kind() == c10::FunctionType::Kind;
        if (!is_function && constant->owningGraph() == &graph) lifter.lift(*constant);
      }
      function->clear_optimized_graphs();
    }
  }
}

bool name_only_cpu(const jit::Module& root) {
  std::vector<jit::GraphFunction*> functions;
  for (jit::Function* function : root._ivalue()->compilation_unit()->get_functions()) {
    function->ensure_defined();
    functions.push_back(&jit::toGraphFunction(*function));
  }
  return name_only(at::kCPU, root, functions);
}

void place_on(const jit::Module& root, c10::Device device) {
  const at::NoGradGuard no_grad;
  lift_constants(root);
  for (const Slot& slot : slots_of(root)) slot.tensor.set_data(slot.tensor.to(device));
  const std::vector<jit::GraphFunction*> functions = functions_of(classes_of(root));
  name_only(device, root, functions);
  for (jit::GraphFunction* function : functions) {
    for (jit::Node* node : nodes_of(*function->graph(), c10::prim::Constant)) {
      if (node->hasAttribute(c10::attr::value) &&
          node->kindOf(c10::attr::value) == jit::AttributeKind::t &&
          node->t(c10::attr::value).dim() > 0) {
        node->t_(c10::attr::value, node->t(c10::attr::value).to(device));
        node->output()->setType(c10::TensorType::get());
      }
    }
  }
}

}  // namespace torchsmash
