// The backend of TorchScript, and the members of `Model` that are about it.
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/canonicalize.h>

#include <regex>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/stopwatch.h"
#include "torchsmash/base/text.h"
#include "torchsmash/base/thread_mode.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/backends/graph_layers.h"
#include "torchsmash/torchscript/graph_uses.h"
#include "torchsmash/torchscript/optimized_methods.h"
#include "torchsmash/torchscript/rewrites.h"
#include "torchsmash/torchscript/script_file.h"
#include "torchsmash/torchscript/slots.h"
#include "torchsmash/torchscript/step_state.h"
#include "torchsmash/torchscript/torch_archive.h"

namespace torchsmash {
namespace {

jit::Method find_method(const jit::Module& module, const std::string& name) {
  if (std::optional<jit::Method> method = module.find_method(name.empty() ? "forward" : name))
    return *method;
  const std::vector<std::string> names = names_of(module.get_methods(), &jit::Method::name);
  if (names.empty()) fail("the module has no methods");
  if (!name.empty()) fail_unknown("method", name, names);
  if (names.size() > 1)
    fail("the module has no forward; name one of its methods: {}", fmt::join(names, ", "));
  return module.get_method(names[0]);
}

std::vector<c10::IValue> arguments_for(const jit::Method& method,
                                       const std::vector<at::Tensor>& inputs) {
  const auto arguments = std::span(method.function().getSchema().arguments()).subspan(1);
  if (arguments.size() == 1 && arguments[0].type()->kind() == c10::ListType::Kind) return {inputs};
  if (arguments.size() == 1 && arguments[0].type()->kind() == c10::TupleType::Kind) {
    return {c10::ivalue::Tuple::create(std::vector<c10::IValue>(inputs.begin(), inputs.end()))};
  }
  std::vector<c10::IValue> values(inputs.begin(), inputs.end());
  for (size_t i = 0; i < std::min(inputs.size(), arguments.size()); ++i) {
    if (!inputs[i].defined()) values[i] = arguments[i].default_value().value_or(c10::IValue());
  }
  return values;
}

/// Prints a graph without the names of values and classes, which differ from one load to the next.
std::string code_of(const jit::GraphFunction& function) {
  static const std::regex mangling(R"(___torch_mangle_\d+\.)");
  const auto graph = jit::Canonicalize(function.graph(), /*keep_unique_names=*/false);
  return std::regex_replace(graph->toString(/*print_source_locations=*/false), mangling, "");
}

/// Prints the scalar attributes that the module's code may read.
std::string settings_of(const jit::Module& module) {
  std::string text;
  for (const jit::NameValue& attribute : module.named_attributes(/*recurse=*/false)) {
    const c10::IValue& value = attribute.value;
    if (attribute.name != "training" && (value.isScalar() || value.isString() || value.isIntList()))
      text += c10::str(attribute.name, '=', value, ';');
  }
  return text;
}

std::vector<ModuleTensor> script_tensors(const jit::Module& root) {
  std::vector<Slot> slots = slots_of(root);
  // A list mostly repeats what attributes hold, and then adds no name.
  std::ranges::stable_partition(slots, [](const Slot& slot) { return !slot.index; });
  std::vector<ModuleTensor> found;
  std::map<TensorIdentity, size_t> index;
  for (const Slot& slot : slots) {
    const auto [place, is_new] = index.try_emplace(identity_of(slot.tensor), found.size());
    if (is_new) found.emplace_back();
    ModuleTensor& entry = found[place->second];
    if (is_new || !slot.index) entry.names.push_back(slot.name);
    entry.is_parameter = entry.is_parameter || slot.is_parameter;
    if (std::ranges::none_of(entry.holders,
                             [&](const at::Tensor& known) { return known.is_same(slot.tensor); })) {
      entry.holders.push_back(slot.tensor);
    }
  }
  return found;
}

class TorchScriptBackend final : public ModelBackend {
 public:
  TorchScriptBackend(ScriptFile file, std::string method)
      : file_(std::move(file)), method_(std::move(method)) {
    if (!method_.empty()) find_method(module(), method_);
  }

  jit::Module module() const { return file_.module; }

  std::string name() const override { return module().type()->name()->name(); }
  std::string method() const override { return method_; }
  std::vector<ModuleTensor> tensors() const override { return script_tensors(module()); }
  bool is_training() const override { return module().attr("training", false).toBool(); }
  void train() const override { module().train(); }
  bool has_graph() const override { return true; }
  void allow_resizing() const override { free_depthwise_widths(module()); }
  void forget_device() const override { place_on(module(), at::kCPU); }

  std::vector<Layer> layers(const Model& /*model*/, const DataModule& /*data*/) const override {
    return layers_from_uses(tensors(), find_uses(module()), pinned_tensors(module()));
  }

  // `smash` replaces the module's methods, so each call looks its own up.
  c10::IValue call(std::vector<at::Tensor>& inputs) const override {
    const jit::Method found = find_method(module(), method_);
    std::vector<c10::IValue> values = arguments_for(found, inputs);
    const ThreadMode per_token(ThreadMode::kPerToken);
    // Calibration pauses calls halfway, and needs every layer to run.
    std::optional<ThreadMode> op_by_op;
    if (original_ && !ThreadMode::has(ThreadMode::kQualityCheck))
      op_by_op.emplace(ThreadMode::kOpByOp);
    return found.name() == "forward" && has_hooks(module()) ? module()(std::move(values))
                                                            : found(std::move(values));
  }

  std::function<void()> enter_eval_mode() const override {
    std::vector<std::pair<jit::Module, std::vector<c10::IValue>>> attributes;
    for (const jit::Module& each : module().modules())
      attributes.emplace_back(each, each._ivalue()->slots());
    set_eval_mode(module());
    return [attributes = std::move(attributes)] {
      for (const auto& [each, values] : attributes) {
        for (size_t slot = 0; slot < values.size(); ++slot)
          each._ivalue()->setSlot(slot, values[slot]);
      }
    };
  }

  // The copy's constants are parameters, and it reuses no step.
  std::shared_ptr<const ModelBackend> working_copy(const Rewrite& rewrite) const override {
    jit::Module copy = copy_structure(module());
    if (rewrite) copy = copy_structure(rewrite(Model(copy, method_)).script());
    auto result =
        std::make_shared<TorchScriptBackend>(ScriptFile{copy, file_.extra_files}, method_);
    result->original_ = module();
    result->step_interval_ = set_step_interval(copy, 1);
    lift_constants(copy);
    fold_parametrizations(copy);
    split_stacks(copy);
    run_unoptimized(copy);
    optimize_methods(copy);
    return result;
  }

  void commit() const override {
    set_step_interval(module(), step_interval_);
    replace_contents(*original_, module());
  }

  Model compiled() const override { return {freeze_graphs(module()), method_}; }

  Model with_step_cache(const TargetModules& blocks, int64_t interval) const override {
    return {add_step_cache(module(), method_, blocks, interval), method_};
  }

  Model other_method(const std::string& name) const override { return {module(), name}; }

  int64_t file_bytes(const Attachments& attachments, Flavor flavor) const override {
    return torchscript_bytes(module(), extra_files(attachments), flavor);
  }

  void save(const std::filesystem::path& path, const Attachments& attachments, Flavor flavor,
            bool is_export) const override {
    jit::ExtraFilesMap files = extra_files(attachments);
    if (is_export) files[kExportMark] = "float";
    save_torchscript(module(), path, flavor, files);
  }

  std::vector<std::string> other_methods() const override {
    const std::string own = find_method(module(), method_).name();
    std::vector<std::string> names;
    for (const jit::Method& other : module().get_methods()) {
      const std::string& name = other.name();
      if (name != own && name.find("step_cache") == std::string::npos && name != "__len__")
        names.push_back(name);
    }
    return names;
  }

  std::vector<std::string> input_names() const override {
    const jit::Method found = find_method(module(), method_);
    const auto arguments = std::span(found.function().getSchema().arguments()).subspan(1);
    return names_of(arguments, &c10::Argument::name);
  }

  std::vector<std::string> warnings() const override {
    std::vector<std::string> all = file_.warnings;
    const ModuleUses uses = find_uses(module());
    if (!uses.modal_op.empty() && is_training()) {
      all.push_back(fmt::format(
          "the model is in training mode, which its {} follows; call eval() on it", uses.modal_op));
    }
    if (const std::string& op = uses.training_op; !op.empty()) {
      all.push_back(
          fmt::format("the model was traced in training mode, and its {} stays so; call eval() and "
                      "trace it again",
                      op));
    }
    return all;
  }

  std::map<std::string, int64_t> fused_ops() const override {
    return fused_ops_of(find_method(module(), method_));
  }

  std::vector<std::string> code() const override {
    std::vector<std::string> texts;
    for (const ScriptClass& each : classes_of(module())) {
      for (const jit::GraphFunction* function : each.functions())
        texts.push_back(code_of(*function));
      for (const jit::Module& instance : each.instances) texts.push_back(settings_of(instance));
    }
    return texts;
  }

  std::string opaque_weight() const override {
    for (const auto& [name, value] : module().named_attributes()) {
      if (value.isCustomClass() && value.type()->str().find("quantized") != std::string::npos)
        return name;
    }
    return "";
  }

 private:
  /// Returns the extra files of the model's source file, plus one that holds the attachments.
  jit::ExtraFilesMap extra_files(const Attachments& attachments) const {
    jit::ExtraFilesMap files = file_.extra_files;
    if (!attachments.empty()) files[kAttachmentsFile] = attachments_text(attachments);
    return files;
  }

  ScriptFile file_;
  std::string method_;
  std::optional<jit::Module>
      original_;  ///< Set in a working copy, as is the step cache's interval.
  int64_t step_interval_ = 1;
};

}  // namespace

Model::Model(const jit::Module& module, const std::string& method)
    : backend_(std::make_shared<TorchScriptBackend>(ScriptFile{module}, method)) {}

Model Model::from_torchscript(const std::filesystem::path& path, const std::string& method,
                              c10::Device device) {
  const Stopwatch loading;
  ScriptFile file = read_torchscript(path, device);
  Model model(file.module, method);
  model.name_ = path.string();
  model.attachments_ = attachments_in(file.extra_files);
  file.extra_files.erase(kAttachmentsFile);
  file.extra_files.erase(kExportMark);
  model.backend_ = std::make_shared<TorchScriptBackend>(std::move(file), method);
  model.use_batcher(BatcherOptions::saved_in(model.attachments_));
  model.set_loaded_from(static_cast<int64_t>(std::filesystem::file_size(path)),
                        loading.milliseconds());
  return model;
}

bool Model::is_script() const {
  return dynamic_cast<const TorchScriptBackend*>(backend_.get()) != nullptr;
}

jit::Module Model::script() const {
  const auto* script = dynamic_cast<const TorchScriptBackend*>(backend_.get());
  if (script == nullptr) fail("{} is not TorchScript", name());
  return script->module();
}

}  // namespace torchsmash
