// Configs, compression and its reports.
#include "torchsmash/smash/smash.h"

#include "torchsmash/calibration/free_memory.h"
#include "torchsmash/python/bindings.h"
#include "torchsmash/smash/inspect.h"

namespace torchsmash::python {
namespace {

template <auto kCompress>
auto compress(const Model& model, SmashConfig config, const std::optional<DataModule>& data,
              py::object show) {
  const ProgressCallback progress = progress_of(std::move(show));
  const py::gil_scoped_release no_gil;
  if (data) config.add_data(*data);
  return kCompress(model, config, progress);
}

}  // namespace

void bind_smash(py::module_& module) {
  using nlohmann::json;
  py::class_<SmashConfig>(module, "SmashConfig")
      .def(py::init(&SmashConfig::from_json))
      .def_static("from_file", &SmashConfig::from_file)
      .def("add", [](SmashConfig& config, std::string_view name,
                     const json& options) { config.add(name, options); })
      .def("get", &SmashConfig::get)
      .def("set", [](SmashConfig& config, std::string_view key,
                     const json& value) { config.set(key, value); })
      .def("contains", &SmashConfig::contains)
      .def("set_resume_folder",
           [](SmashConfig& config, const std::filesystem::path& folder) {
             config.set_resume_folder(folder);
           })
      .def("to_json", &SmashConfig::to_json);

  py::class_<SmashReport>(module, "SmashReport")
      .def_readonly("warnings", &SmashReport::warnings)
      .def_property_readonly("original_bytes", &SmashReport::original_bytes)
      .def_property_readonly("bytes", &SmashReport::bytes)
      .def_property_readonly("resident_bytes", &SmashReport::resident_bytes)
      .def_property_readonly("dense_fallbacks", &SmashReport::dense_fallbacks)
      .def_property_readonly("bits", &SmashReport::bits)
      .def_property_readonly("sparsity", &SmashReport::sparsity)
      .def_property_readonly(
          "is_within_bound",
          [](const SmashReport& report) {
            return report.quality ? std::optional(report.quality->is_within_bound()) : std::nullopt;
          })
      .def("to_dict", &SmashReport::to_json)
      .def("__str__", printed<SmashReport>)
      .def("__repr__", [](const SmashReport& report) { return valid_utf8(summary_of(report)); });

  py::class_<SmashedModel, Model>(module, "SmashedModel")
      .def("config", [](const SmashedModel& model) { return model.config().to_json(); })
      .def("report", &SmashedModel::report)
      .def(
          "save",
          // Python's module may have other tensors by now: `to` replaces its buffers, for one.
          [](SmashedModel model, const Model& current, const std::filesystem::path& path) {
            static_cast<Model&>(model) = current;
            model.save(path);
          },
          WithoutGil());
  module.def("smash", compress<smash>);
  module.def("preview", compress<preview>);
  module.def("inspect", py::overload_cast<const Model&>(inspect), WithoutGil());
  module.def("inspect", py::overload_cast<const std::filesystem::path&>(inspect), WithoutGil());
  module.def("release_free_memory", release_free_memory);
}

}  // namespace torchsmash::python
