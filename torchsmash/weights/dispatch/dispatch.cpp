// The dispatcher fallback, for every op that has no handler in another file of this folder.
#include "torchsmash/weights/dispatch/dispatch.h"

#include <algorithm>
#include <list>
#include "torchsmash/base/fail.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {
namespace {

/// The weight itself behind a matrix view.
at::Tensor weight_of(const at::Tensor& tensor) {
  const auto* view = std::get_if<MatrixView>(payload_of(tensor));
  return view == nullptr ? tensor : view->weight;
}

/// Whether reading `tensor` gives a temporary, and not a view of its own storage.
bool reads_as_temporary(const at::Tensor& tensor) {
  if (payload_of(tensor) == nullptr) return false;
  const Source* source = source_of(tensor);
  return source == nullptr || !source->has_storage() || source->mask.defined();
}

/// A write to a masked or observed weight reaches its storage. No other virtual tensor has any.
void check_writable(const at::Tensor& tensor, std::string_view op) {
  if (is_packed(tensor)) {
    fail("{} would write to a packed weight, which is read-only; torchsmash::unpack undoes that",
         op);
  }
  const Source* source = source_of(tensor);
  if (payload_of(tensor) != nullptr && (source == nullptr || !source->has_storage())) {
    fail("{} would write through a view of a masked or packed weight, and the write would be lost",
         op);
  }
}

template <typename Change>
void change_tensors(c10::IValue& value, const Change& change) {
  if (value.isTensor()) {
    value = change(value.toTensor());
  } else if (value.isTensorList()) {
    c10::List<at::Tensor> changed;
    for (const at::Tensor& tensor : value.toTensorVector()) changed.push_back(change(tensor));
    value = std::move(changed);
  }
}

void fill_unless_skipped(const c10::OperatorHandle& op, c10::Stack* stack) {
  if (!is_skipping_fills()) return call_dense(op, stack);
  return_value(op, stack, arguments_of(op, stack)[0]);
}

/// `set_data` asks this first, and then takes all of `from`, which must thus have the mask.
bool prepare_set_data(const at::Tensor& self, const at::Tensor& from) {
  const Source* source = source_of(self);
  if (source != nullptr && source->mask.defined() && payload_of(from) == nullptr &&
      from.sizes() == self.sizes() && from.layout() == at::kStrided)
    mask(from, source->mask);
  return self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

/// These allocate and then fill. Going on without excluding our key lets the fill be skipped.
void allocate_random(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kVirtualKey),
                     stack);
}

}  // namespace

std::optional<MatrixView> as_matrix_view(const at::Tensor& tensor) {
  const Payload* payload = payload_of(tensor);
  if (const auto* view = std::get_if<MatrixView>(payload)) return *view;
  const auto* source = std::get_if<Source>(payload);
  if (source == nullptr || tensor.dim() != 2) return std::nullopt;
  if (source->packed == nullptr && source->observer.expired()) return std::nullopt;
  return MatrixView{tensor, {Range{0, tensor.size(0)}, Range{0, tensor.size(1)}}};
}

bool has_matrix_view(std::span<const c10::IValue> arguments) {
  const auto is_view = [](const at::Tensor& tensor) { return as_matrix_view(tensor).has_value(); };
  const auto holds_view = [&](const c10::IValue& value) {
    return value.isTensorList() ? std::ranges::any_of(value.toTensorVector(), is_view)
                                : value.isTensor() && is_view(value.toTensor());
  };
  return std::ranges::any_of(arguments, holds_view);
}

void notify(const at::Tensor& weight, const WeightUse& use) {
  const Source* source = source_of(weight);
  if (source == nullptr) return;
  if (const auto observer = source->observer.lock()) (*observer)(use);
}

at::Tensor read_dense(const at::Tensor& tensor) {
  const at::Tensor weight = weight_of(tensor);
  if (is_packed(weight)) ++source_of(weight)->packed->calls().dense;
  return dense(tensor);
}

at::Tensor read_dense(const at::Tensor& tensor, std::string_view op) {
  if (payload_of(tensor) == nullptr) return tensor;
  notify(weight_of(tensor), {.op = op});
  return read_dense(tensor);
}

void call_dense(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::span<c10::IValue> values = arguments_of(op, stack);
  bool may_view_temporary = false;
  std::list<Unhidden> written;
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    change_tensors(values[i], [&](const at::Tensor& tensor) {
      if (alias != nullptr && alias->isWrite()) {
        check_writable(tensor, schema.name());
        notify(tensor, {.kind = WeightUse::Kind::kWrite, .op = schema.name()});
        if (source_of(tensor) != nullptr && source_of(tensor)->mask.defined())
          written.emplace_back(tensor);
        return tensor;
      }
      if (i == 0 && alias != nullptr) may_view_temporary = reads_as_temporary(tensor);
      return read_dense(tensor, schema.name());
    });
  }
  const at::Tensor temporary =
      may_view_temporary && values[0].isTensor() ? values[0].toTensor() : at::Tensor();
  const BelowVirtualWeights below;
  op.callBoxed(stack);
  if (!temporary.defined()) return;
  change_tensors(stack->back(), [&](const at::Tensor& out) {
    if (!out.is_alias_of(temporary)) return out;
    return make_virtual(out, out.sizes(), out.strides(), out.scalar_type(), ReadOnly{out});
  });
}

void decompose(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op, c10::Stack* stack) {
  return std::span(*stack).last(op.schema().arguments().size());
}

void return_value(const c10::OperatorHandle& op, c10::Stack* stack, c10::IValue result) {
  stack->resize(stack->size() - op.schema().arguments().size());
  stack->push_back(std::move(result));
}

// A second registration of this fallback aborts the process, which is why the runtime is exactly
// one shared library.
TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&call_dense>());
}

TORCH_LIBRARY_IMPL(aten, DeferredInit, library) {
  library.impl("_has_compatible_shallow_copy_type", &prepare_set_data);
  register_boxed<&fill_unless_skipped>(library, {"uniform_", "normal_"});
  register_boxed<&allocate_random>(library, {"rand", "randn"});
}

}  // namespace torchsmash
