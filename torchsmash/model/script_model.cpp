// The members of `Model` that are about TorchScript.
#include "torchsmash/fail.h"
#include "torchsmash/io/text.h"
#include "torchsmash/model/model.h"
#include "torchsmash/runtime/script_file.h"
#include "torchsmash/script/graph_uses.h"
#include "torchsmash/stopwatch.h"

namespace torchsmash {
namespace {

jit::Method find_method(const jit::Module& module, const std::string& name) {
  if (std::optional<jit::Method> method = module.find_method(name.empty() ? "forward" : name))
    return *method;
  std::vector<std::string> names;
  for (const jit::Method& method : module.get_methods()) names.push_back(method.name());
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

c10::IValue call(const jit::Method& method, const std::vector<at::Tensor>& inputs) {
  jit::Module module = method.owner();
  std::vector<c10::IValue> values = arguments_for(method, inputs);
  return method.name() == "forward" && has_hooks(module) ? module(std::move(values))
                                                         : method(std::move(values));
}

}  // namespace

struct Model::Script {
  jit::Module module;
  std::string method;
  jit::ExtraFilesMap extra_files;
  std::vector<std::string> warnings;
};

Model::Model(const jit::Module& module, const std::string& method)
    : script_(std::make_shared<Script>(Script{module, method})),
      // `smash` replaces the module's methods, so each call looks its own up.
      forward_([module, method](const std::vector<at::Tensor>& inputs) {
        return call(find_method(module, method), inputs);
      }),
      name_(module.type()->name()->name()) {
  if (!method.empty()) find_method(module, method);
}

Model Model::from_torchscript(const std::filesystem::path& path, const std::string& method,
                              c10::Device device) {
  const Stopwatch loading;
  ScriptFile file = read_torchscript(path, device);
  Model model(file.module, method);
  model.name_ = path.string();
  model.attachments_ = attachments_in(file.extra_files);
  model.use_batcher(BatcherOptions::saved_in(model.attachments_));
  file.extra_files.erase(kAttachmentsFile);
  file.extra_files.erase(kExportMark);
  model.script_->extra_files = std::move(file.extra_files);
  model.script_->warnings = std::move(file.warnings);
  model.set_loaded_from(static_cast<int64_t>(std::filesystem::file_size(path)),
                        loading.milliseconds());
  return model;
}

jit::Module Model::script() const {
  if (!is_script()) fail("{} is a module tree, not TorchScript", name());
  return script_->module;
}

std::string Model::method() const { return is_script() ? script_->method : ""; }

std::vector<std::string> Model::input_names() const {
  std::vector<std::string> names;
  if (!is_script()) return names;
  const jit::Method method = find_method(script_->module, script_->method);
  for (const c10::Argument& argument :
       std::span(method.function().getSchema().arguments()).subspan(1)) {
    names.push_back(argument.name());
  }
  return names;
}

std::vector<std::string> Model::warnings() const {
  if (!is_script()) return {};
  std::vector<std::string> all = script_->warnings;
  const ModuleUses uses = find_uses(script_->module);
  if (!uses.modal_op.empty() && script_->module.attr("training", false).toBool()) {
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

jit::ExtraFilesMap Model::extra_files() const {
  jit::ExtraFilesMap files = script_->extra_files;
  try {
    if (!attachments_.empty())
      files[kAttachmentsFile] = nlohmann::json{{"attachments", attachments_}}.dump();
  } catch (const nlohmann::json::type_error&) {
    fail("an attachment is not UTF-8 text");
  }
  return files;
}

}  // namespace torchsmash
