// The extension module, whose interface torchsmash/_native.pyi declares.
#include <torch/csrc/autograd/python_variable.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/python/bindings.h"

namespace torchsmash::python {

c10::IValue to_ivalue(py::handle value) {
  if (value.is_none()) return {};
  if (THPVariable_Check(value.ptr())) return value.cast<at::Tensor>();
  if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
  if (py::isinstance<py::int_>(value)) return value.cast<int64_t>();
  if (py::isinstance<py::float_>(value)) return value.cast<double>();
  if (py::isinstance<py::str>(value)) return value.cast<std::string>();
  if (py::isinstance<py::dict>(value)) {
    c10::impl::GenericDict items(c10::AnyType::get(), c10::AnyType::get());
    for (const auto& [key, item] : value.cast<py::dict>())
      items.insert(to_ivalue(key), to_ivalue(item));
    return items;
  }
  const bool is_tuple = py::isinstance<py::tuple>(value);
  if (!is_tuple && !py::isinstance<py::list>(value))
    throw py::type_error(fmt::format("a program cannot take a {}", Py_TYPE(value.ptr())->tp_name));
  c10::impl::GenericList items(c10::AnyType::get());
  for (const py::handle item : value) items.push_back(to_ivalue(item));
  return is_tuple ? c10::IValue(c10::ivalue::Tuple::create(items.vec())) : c10::IValue(items);
}

py::object to_python(const c10::IValue& value) {
  if (value.isNone()) return py::none();
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isBool()) return py::cast(value.toBool());
  if (value.isInt()) return py::cast(value.toInt());
  if (value.isDouble()) return py::cast(value.toDouble());
  if (value.isString()) return py::cast(value.toStringRef());
  if (value.isGenericDict()) {
    py::dict items;
    for (const auto& item : value.toGenericDict())
      items[to_python(item.key())] = to_python(item.value());
    return items;
  }
  if (!value.isTuple() && !value.isList()) fail("the program returns a {}", value.tagKind());
  py::list items;
  for (const c10::IValue& item :
       value.isTuple() ? value.toTupleRef().elements().asArrayRef() : value.toListRef())
    items.append(to_python(item));
  return value.isTuple() ? py::object(py::tuple(items)) : py::object(items);
}

namespace {

py::object in_python_terms(const char* message) {
  return py::str(valid_utf8(message)).attr("replace")("torchsmash::", "torchsmash.");
}

void raise_in_python(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (Interrupt& interrupt) {
    interrupt.error.restore();
  } catch (const Error& error) {
    const char* const type = error.kind() == Error::Kind::kBadInput ? "BadInputError"
                             : error.kind() == Error::Kind::kBudget ? "BudgetError"
                                                                    : "SystemFailureError";
    py::set_error(py::module_::import("torchsmash.errors").attr(type),
                  in_python_terms(error.what()));
  } catch (const c10::Error& error) {
    py::set_error(PyExc_RuntimeError, in_python_terms(error.what_without_backtrace()));
  }
}

}  // namespace
}  // namespace torchsmash::python

PYBIND11_MODULE(_native, module) {
  using namespace torchsmash::python;
  py::register_local_exception_translator(raise_in_python);
  bind_models(module);
  bind_data(module);
  bind_smash(module);
  bind_evaluation(module);
  bind_sparsity(module);
}
