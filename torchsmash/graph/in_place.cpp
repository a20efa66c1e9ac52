#include "torchsmash/graph/in_place.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/record_function.h>

#include <set>

#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {
namespace {

bool is_only_reference(const at::TensorBase& tensor) {
  return tensor.use_count() == 1 && tensor.weak_use_count() == 1;
}

// Storage that cannot be resized is borrowed, as from `from_blob` or a mapped file.
bool owns_memory_alone(const at::Tensor& x) {
  const bool is_view = x.is_view();
  return is_only_reference(x) && (!is_view || is_only_reference(x._base())) &&
         x.storage().use_count() == (is_view ? 2 : 1) && x.storage().resizable() &&
         x.storage().nbytes() == x.nbytes();
}

/// Whether the operand leaves the result with the type, shape and strides of `x`.
bool fits_into(const c10::IValue& operand, const at::Tensor& x) {
  if (!operand.isTensor()) return !operand.isComplexDouble();
  const at::Tensor& other = operand.toTensor();
  if (other.unsafeGetTensorImpl()->is_wrapped_number()) return !other.is_complex();
  return is_plain_float(other) && at::is_expandable_to(other.sizes(), x.sizes());
}

}  // namespace

std::optional<c10::OperatorHandle> in_place_variant(const c10::OperatorHandle& op) {
  static const std::set<std::string> known = {
      "aten::add.Tensor", "aten::div.Tensor", "aten::gelu",      "aten::hardswish",
      "aten::hardtanh",   "aten::mul.Tensor", "aten::relu",      "aten::sigmoid",
      "aten::silu",       "aten::tanh",       "aten::sub.Tensor"};
  const c10::OperatorName& name = op.operator_name();
  if (!known.contains(c10::toString(name))) return std::nullopt;
  return c10::Dispatcher::singleton().findSchema({name.name + "_", name.overload_name});
}

bool may_overwrite_first(const c10::Stack& arguments) {
  if (at::GradMode::is_enabled() || !arguments[0].isTensor()) return false;
  const at::Tensor& x = arguments[0].toTensor();
  if (!is_plain_float(x) || !owns_memory_alone(x) || !x.is_non_overlapping_and_dense() ||
      x.requires_grad() || (x.is_inference() && !c10::InferenceMode::is_enabled()))
    return false;
  // Whatever watches the ops must see those of the graph.
  if (is_tracing() || at::hasCallbacks() || at::isTensorSubclassLike(x)) return false;
  return std::all_of(arguments.begin() + 1, arguments.end(),
                     [&](const c10::IValue& other) { return fits_into(other, x); });
}

}  // namespace torchsmash
