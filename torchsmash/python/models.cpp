// Python's modules and programs as models, and their weights and files.
#include "torchsmash/base/fail.h"
#include "torchsmash/io/model_file.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/foreign_module.h"
#include "torchsmash/python/bindings.h"
#include "torchsmash/runtime/serialization.h"
#include "torchsmash/torchscript/torch_archive.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash::python {
namespace {

/// Holds the tensors of a Python module's state dict, and shares its training flag.
class Mirror final : public ForeignModule {
 public:
  /// `type_of(module)` gives the kind of a layer and its groups.
  Mirror(const py::object& module, const py::function& type_of)
      : ForeignModule(py::str(py::type::of(module).attr("__name__"))),
        state_(module.attr("__dict__")) {
    std::tie(type.kind, type.groups) = type_of(module).cast<std::pair<LayerType::Kind, int64_t>>();
    const auto each_in = [&](const char* members, const auto& visit) {
      for (const auto& [key, member] : py::dict(module.attr(members))) {
        if (!member.is_none())
          visit(key.cast<std::string>(), py::reinterpret_borrow<py::object>(member));
      }
    };
    each_in("_parameters", [&](const std::string& key, const py::object& tensor) {
      parameters_.insert(key, tensor.cast<at::Tensor>());
    });
    each_in("_buffers", [&](const std::string& key, const py::object& tensor) {
      if (!module.attr("_non_persistent_buffers_set").contains(key))
        register_buffer(key, tensor.cast<at::Tensor>());
    });
    each_in("_modules", [&](const std::string& key, const py::object& child) {
      register_module(key, std::make_shared<Mirror>(child, type_of));
    });
  }

  // Destructors restore the mode, so these run no Python code, in which Ctrl-C would raise.
  void train(bool on) override {
    state_.with([&](const py::object& state) { state["training"] = on; });
    ForeignModule::train(on);
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): every module has the flag.
  bool is_training() const noexcept override {
    return state_.with([](const py::object& state) { return state["training"].cast<bool>(); });
  }

 private:
  Object state_;
};

Model model_of_module(const py::object& module, const py::function& type_of, py::object call,
                      std::vector<std::string> input_names) {
  const auto mirror = std::make_shared<Mirror>(module, type_of);
  mirror->input_names = std::move(input_names);
  return {mirror, [forward = Object(std::move(call))](std::vector<at::Tensor>& inputs) {
            return forward.with([&](const py::object& f) { return to_ivalue(f(inputs)); });
          }};
}

py::object call_program(const Program& program, const py::args& inputs, const py::kwargs& named) {
  const std::vector<c10::IValue> in_order = c10::fmap(inputs, to_ivalue);
  Program::NamedInputs by_name;
  for (const auto& [name, value] : named) by_name[name.cast<std::string>()] = to_ivalue(value);
  return to_python([&] {
    const py::gil_scoped_release no_gil;
    return program.forward(in_order, by_name);
  }());
}

/// Saves the program at `exported` with packed `weights` in the place of its own.
void save_program_with(const std::filesystem::path& exported,
                       const std::map<std::string, at::Tensor>& weights,
                       const Attachments& attachments, const std::filesystem::path& path) {
  const Model model = Model::from_program(exported);
  const std::map<std::string, at::Tensor> own = model.program().tensors();
  for (const auto& [name, weight] : weights) {
    if (!own.contains(name)) fail("the exported program lacks the weight {:?}", name);
    set_source(own.at(name), {.packed = source_of(weight)->packed});
  }
  model.backend().save(path, attachments, Flavor::kPortable, /*is_export=*/false);
}

/// Returns the file's attachments, and for each of its names the one under which it stores that.
std::pair<Attachments, std::map<std::string, std::string>> describe_file(
    const std::filesystem::path& path) {
  const ModelFile file(open_tensors(path));
  std::map<std::string, std::string> stored = file.aliases();
  for (const auto& [name, shape] : file.shapes()) stored[name] = name;
  return {file.attachments(), stored};
}

}  // namespace

void bind_models(py::module_& module) {
  using enum LayerType::Kind;
  py::enum_<LayerType::Kind>(module, "LayerKind")
      .value("UNKNOWN", kUnknown)
      .value("LINEAR", kLinear)
      .value("TRANSPOSED_LINEAR", kTransposedLinear)
      .value("CONVOLUTION", kConvolution)
      .value("TRANSPOSED_CONVOLUTION", kTransposedConvolution)
      .value("EMBEDDING", kEmbedding)
      .value("RENORMALIZED_EMBEDDING", kRenormalizedEmbedding)
      .value("ATTENTION", kAttention)
      .value("RECURRENT", kRecurrent)
      .value("NORM", kNorm);

  py::class_<Program>(module, "Program")
      .def("__call__", call_program)
      .def("input_names", &Program::input_names)
      .def("tensors", &Program::tensors)
      .def("methods", &Program::methods)
      .def("method", &Program::method)
      .def("attachments", &Program::attachments)
      .def("reset_step_cache", &Program::reset_step_cache)
      .def("set_step_cache_interval", &Program::set_step_cache_interval)
      .def("save", &Program::save, WithoutGil());
  module.def("load_program", load_program, WithoutGil());
  module.def("save_program_with", save_program_with, WithoutGil());

  py::class_<Model>(module, "Model")
      .def(py::init<const Program&>())
      .def(py::init(&model_of_module))
      .def("attach", &Model::attach)
      .def("attachments", &Model::attachments)
      .def("select_output", &Model::select_output)
      .def("set_class_axis", &Model::set_class_axis)
      .def("set_example_inputs", &Model::set_example_inputs)
      .def("set_name", &Model::set_name);
  module.def(
      "save",
      [](const Model& model, const std::filesystem::path& path) {
        torchsmash::save(model.module(), path, model.attachments());
      },
      WithoutGil());
  module.def(
      "load",
      [](const Model& model, const std::filesystem::path& path) {
        return torchsmash::load(model.module(), path);
      },
      WithoutGil());
  module.def("unpack", [](const Model& model) { unpack(model.module()); }, WithoutGil());
  module.def("describe_file", describe_file);

  module.def("is_packed", is_packed);
  module.def("is_virtual", [](const at::Tensor& tensor) { return payload_of(tensor) != nullptr; });
  module.def("dense", dense, WithoutGil());
  module.def("check_can_unpack", check_can_unpack);
}

}  // namespace torchsmash::python
