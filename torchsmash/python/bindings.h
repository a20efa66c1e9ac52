// What the bindings share. Long work runs without the GIL, which a callback takes for its duration.
#pragma once

#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "torchsmash/base/progress.h"
#include "torchsmash/base/text.h"

namespace torchsmash::python {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// Carries `KeyboardInterrupt` and its like. It is no `std::exception`, which the library may take
/// for a failed trial.
struct Interrupt {
  py::error_already_set error;
};

/// A Python object that any thread may copy, call and drop.
class Object {
 public:
  explicit Object(py::object object)
      : object_(new py::object(std::move(object)), [](const py::object* held) {
          const py::gil_scoped_acquire gil;
          delete held;
        }) {}

  /// Returns `use(object)`, which runs with the GIL.
  template <typename Use>
  auto with(const Use& use) const {
    const py::gil_scoped_acquire gil;
    try {
      return use(*object_);
    } catch (const py::error_already_set& error) {
      if (error.matches(PyExc_Exception)) throw;
      throw Interrupt{
          error};  // NOLINT(hicpp-exception-baseclass, bugprone-std-exception-baseclass)
    }
  }

  template <typename Result = void, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    return with([&](const py::object& object) {
      return object.attr(method)(arguments...).template cast<Result>();
    });
  }

 private:
  std::shared_ptr<py::object> object_;
};

/// Calls `show(stage, done, total)`. Python's signal handlers run there, so Ctrl-C cancels the
/// work.
inline ProgressCallback progress_of(py::object show) {
  return [target = Object(std::move(show))](const Progress& progress) {
    target.call("__call__", progress.stage, progress.done, progress.total);
  };
}

/// These take tensors, numbers, strings and `None`, in any nesting of tuples, lists and dicts.
c10::IValue to_ivalue(py::handle value);
py::object to_python(const c10::IValue& value);

template <typename Printable>
std::string printed(const Printable& value) {
  return valid_utf8(c10::str(value));
}

void bind_models(py::module_& module);
void bind_data(py::module_& module);
void bind_smash(py::module_& module);
void bind_evaluation(py::module_& module);
void bind_sparsity(py::module_& module);

}  // namespace torchsmash::python

template <>
struct pybind11::detail::type_caster<nlohmann::json> {
  PYBIND11_TYPE_CASTER(nlohmann::json, const_name("object"));

  bool load(handle source, bool /*converts*/) {
    const cpp_function plain([](const object& other) -> object {
      if (hasattr(other, "tolist")) return other.attr("tolist")();
      if (hasattr(other, "items")) return dict(other);
      return module_::import("os").attr("fspath")(other);
    });
    const object text = module_::import("json").attr("dumps")(source, arg("default") = plain,
                                                              arg("allow_nan") = false);
    value = torchsmash::parse_json(text.cast<std::string>(), "the value");
    return true;
  }

  static handle cast(const nlohmann::json& source, return_value_policy /*policy*/,
                     handle /*parent*/) {
    return module_::import("json").attr("loads")(torchsmash::shown(source)).release();
  }
};
