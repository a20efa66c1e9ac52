#include "torchsmash/torchscript/slots.h"

#include "torchsmash/base/fail.h"

namespace torchsmash {
namespace {

bool holds_tensors(const c10::TypePtr& type) {
  return type->isSubtypeOf(*c10::OptionalType::ofTensor());
}

bool is_tensor_list(const c10::TypePtr& type) {
  return type->kind() == c10::ListType::Kind && holds_tensors(type->containedType(0));
}

}  // namespace

void Slot::set(const at::Tensor& value) const {
  if (!index) return owner._ivalue()->setAttr(attribute, value);
  const c10::impl::GenericList list = owner.attr(attribute).toList().copy();
  list.set(*index, value);
  owner._ivalue()->setAttr(attribute, list);
}

std::vector<Slot> own_slots(const jit::Module& module, const std::string& prefix) {
  std::vector<Slot> slots;
  const c10::ClassType& type = *module.type();
  for (size_t i = 0; i < type.numAttributes(); ++i) {
    const std::string& attribute = type.getAttributeName(i);
    const auto add = [&](const c10::IValue& value, std::optional<size_t> index) {
      if (!value.isTensor() || !value.toTensor().defined()) return;
      const std::string name =
          index ? fmt::format("{}{}.{}", prefix, attribute, *index) : prefix + attribute;
      slots.push_back({module, attribute, index, name, value.toTensor(), type.is_parameter(i)});
    };
    const c10::IValue& value = module._ivalue()->getSlot(i);
    if (holds_tensors(type.getAttribute(i))) add(value, std::nullopt);
    if (!is_tensor_list(type.getAttribute(i))) continue;
    for (size_t index = 0; index < value.toListRef().size(); ++index)
      add(value.toListRef()[index], index);
  }
  return slots;
}

std::vector<Slot> slots_of(const jit::Module& root) {
  std::vector<Slot> slots;
  for (const auto& [path, module] : root.named_modules()) {
    const size_t holder = path.find(kConstantsHolder);
    const std::string prefix = holder != std::string::npos ? path.substr(0, holder)
                               : path.empty()              ? ""
                                                           : path + '.';
    std::ranges::move(own_slots(module, prefix), std::back_inserter(slots));
  }
  return slots;
}

std::set<const c10::TensorImpl*> pinned_tensors(const jit::Module& root) {
  std::set<const c10::TensorImpl*> pinned;
  const auto pin_all = [&](const c10::IValue& container) {
    container.visit([&](const c10::IValue& value) {
      if (value.isTensor()) pinned.insert(value.toTensor().unsafeGetTensorImpl());
      return false;
    });
  };
  for (const jit::Module& module : root.modules()) {
    if (module.find_method("__getstate__")) pin_all(module._ivalue());
    for (size_t i = 0; i < module.type()->numAttributes(); ++i) {
      const c10::TypePtr& type = module.type()->getAttribute(i);
      const c10::IValue& value = module._ivalue()->getSlot(i);
      if (!value.isModule() && !holds_tensors(type) && !is_tensor_list(type)) pin_all(value);
    }
  }
  return pinned;
}

}  // namespace torchsmash
