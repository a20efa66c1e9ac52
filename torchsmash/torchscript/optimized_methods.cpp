#include "torchsmash/torchscript/optimized_methods.h"

#include <torch/csrc/jit/api/function_impl.h>

#include <mutex>

#include "torchsmash/base/thread_mode.h"
#include "torchsmash/torchscript/lowering.h"

namespace torchsmash {
namespace {

bool is_channels_last(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined() ||
      value.toTensor().layout() != at::kStrided || value.toTensor().is_nested())
    return false;
  return !value.toTensor().is_contiguous() &&
         value.toTensor().suggest_memory_format() != at::MemoryFormat::Contiguous;
}

/// Whether the tensor shares memory with an input, or with an item of one.
bool is_among_inputs(const at::Tensor& tensor, c10::ArrayRef<c10::IValue> inputs) {
  bool is_found = false;
  for (const c10::IValue& input : inputs) {
    input.visit([&](const c10::IValue& part) {
      is_found = is_found || (part.isTensor() && part.toTensor().has_storage() &&
                              part.toTensor().is_alias_of(tensor));
      return part.isObject();  // The attributes that the method reads are inputs too.
    });
  }
  return is_found;
}

/// TorchScript does not record the strides of its outputs. Those of ordinary inputs and weights are
/// contiguous, where the optimized executor may have made them channels-last.
void make_contiguous(const c10::IValue& output, c10::ArrayRef<c10::IValue> inputs) {
  output.visit([&](const c10::IValue& part) {
    if (!part.isTensor() || !part.toTensor().has_storage() || part.toTensor().is_contiguous())
      return part.isObject();
    const at::Tensor& tensor = part.toTensor();
    if (!is_among_inputs(tensor, inputs))
      tensor.set_data(in_format(tensor, at::MemoryFormat::Contiguous));
    return false;
  });
}

class OptimizedFunction final : public jit::GraphFunction, public torch::CustomClassHolder {
 public:
  explicit OptimizedFunction(jit::GraphFunction& original)
      : GraphFunction(original.qualname(), original.graph(), nullptr,
                      jit::ExecutorExecutionMode::SIMPLE) {
    setSchema(original.getSchema());
  }

  void run(jit::Stack& stack) override {
    const ThreadMode per_token(ThreadMode::kPerToken);
    if (!OptimizedGraph::is_allowed() || !prepare()) return GraphFunction::run(stack);
    const c10::Stack inputs = lowered_->inputs_for(jit::last(stack, num_inputs()));
    if (!OptimizedGraph::suits(inputs)) return GraphFunction::run(stack);
    c10::IValue output = optimized_->run(inputs).at(0);
    if (std::ranges::none_of(inputs, is_channels_last)) make_contiguous(output, inputs);
    jit::drop(stack, num_inputs());
    stack.push_back(std::move(output));
  }

  FusedOps fused_ops(const c10::IValue& module) {
    const at::NoGradGuard no_grad;
    c10::Stack arguments(num_inputs());
    arguments[0] = module;
    return prepare() && OptimizedGraph::suits(lowered_->inputs_for(arguments))
               ? optimized_->fused_ops()
               : FusedOps();
  }

 private:
  /// Returns whether the method can be lowered.
  bool prepare() {
    std::call_once(preparing_, [&] {
      std::optional<LoweredMethod> lowered = lower_method(*graph());
      if (!lowered) return;
      optimized_ = std::make_unique<OptimizedGraph>(lowered->graph, lowered->held_inputs());
      lowered_ = std::make_unique<LoweredMethod>(*std::move(lowered));
    });
    return lowered_ != nullptr;
  }

  std::once_flag preparing_;
  std::unique_ptr<LoweredMethod> lowered_;
  std::unique_ptr<OptimizedGraph> optimized_;
};

/// Returns the optimized form of a method, which lives as long as the compilation unit. That owns
/// only functions of its own making, so a class that no module uses holds this one.
jit::Function* optimized(jit::Function* method, const std::shared_ptr<jit::CompilationUnit>& unit) {
  if (dynamic_cast<OptimizedFunction*>(method) != nullptr) return method;
  method->ensure_defined();
  const auto function = c10::make_intrusive<OptimizedFunction>(jit::toGraphFunction(*method));
  const auto owner = c10::ClassType::create(unit->mangle("torchsmash.OptimizedMethod"), unit);
  owner->addConstant("function", c10::IValue::make_capsule(function));
  unit->register_type(owner);
  return function.get();
}

}  // namespace

void optimize_methods(const jit::Module& root) {
  for (const ScriptClass& each : classes_of(root)) {
    // Each method moves to the end of the list, which so keeps its order.
    for (jit::Function* method : std::vector(each.type->methods())) {
      jit::Function* const replacement = optimized(method, each.type->compilation_unit());
      each.type->unsafeRemoveMethod(method->name());
      each.type->addMethod(replacement);
    }
  }
}

FusedOps fused_ops_of(const jit::Method& method) {
  auto* const optimized = dynamic_cast<OptimizedFunction*>(&method.function());
  return optimized == nullptr ? FusedOps() : optimized->fused_ops(method.owner()._ivalue());
}

}  // namespace torchsmash
