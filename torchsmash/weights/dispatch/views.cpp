// Ops whose result is still the virtual weight: transposes, slices, copies and conversions.
#include <ATen/ATen.h>
#include <torch/library.h>

#include "torchsmash/weights/dispatch/dispatch.h"

namespace torchsmash {
namespace {

using c10::Stack;

at::Tensor to_tensor(MatrixView view) {
  const at::Tensor weight = view.weight;
  std::array<int64_t, 2> sizes = {};
  std::array<int64_t, 2> strides = {};
  for (int64_t axis = 0; axis < 2; ++axis) {
    const int64_t shown = view.transposed ? 1 - axis : axis;
    sizes.at(shown) = view.ranges.at(axis).end - view.ranges.at(axis).begin;
    strides.at(shown) = weight.stride(axis);
  }
  return make_virtual(weight, sizes, strides, weight.scalar_type(), std::move(view));
}

/// `t`, and `transpose` of two different axes.
void transpose(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  std::optional<MatrixView> view = as_matrix_view(arguments[0].toTensor());
  const auto axis = [&](size_t i) { return c10::maybe_wrap_dim(arguments[i].toInt(), 2); };
  if (!view || (arguments.size() == 3 && axis(1) == axis(2))) return call_dense(op, stack);
  view->transposed = !view->transposed;
  return_value(op, stack, to_tensor(std::move(*view)));
}

void permute(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const at::Tensor self = arguments[0].toTensor();
  if (!as_matrix_view(self) || arguments[1].toIntVector() != std::vector<int64_t>{1, 0})
    return call_dense(op, stack);
  return_value(op, stack, self.t());
}

void slice(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = arguments_of(op, stack);  // self, dim, start, end, step
  std::optional<MatrixView> view = as_matrix_view(arguments[0].toTensor());
  if (!view || arguments[4].toSymInt() != 1) return call_dense(op, stack);
  const int64_t shown = c10::maybe_wrap_dim(arguments[1].toInt(), 2);
  Range& range = view->ranges.at(view->transposed ? 1 - shown : shown);
  const int64_t size = range.end - range.begin;
  const auto position = [size](const c10::IValue& value, int64_t otherwise) {
    const int64_t index = value.isNone() ? otherwise : value.toSymInt().expect_int();
    return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size);
  };
  const int64_t begin = position(arguments[2], 0);
  range = {range.begin + begin, range.begin + std::max(begin, position(arguments[3], size))};
  return_value(op, stack, to_tensor(std::move(*view)));
}

/// `split` by one size or by a list of them, as slices.
void split(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = arguments_of(op, stack);  // self, size or sizes, dim
  const at::Tensor self = arguments[0].toTensor();
  if (!as_matrix_view(self)) return call_dense(op, stack);
  const int64_t axis = arguments[2].toInt();
  // LibTorch splits a stand-in of the same length, which checks the sizes too.
  arguments[0] = at::empty({}, at::kByte).expand(self.sizes());
  call_dense(op, stack);
  c10::List<at::Tensor> parts;
  int64_t begin = 0;
  for (const at::Tensor& part : stack->back().toTensorVector()) {
    parts.push_back(self.slice(axis, begin, begin + part.size(axis)));
    begin += part.size(axis);
  }
  stack->back() = std::move(parts);
}

/// Runs the op with `stand_in` in the place of its first argument. The result stays on the stack.
at::Tensor call_on(const c10::OperatorHandle& op, Stack* stack, const at::Tensor& stand_in) {
  arguments_of(op, stack)[0] = stand_in;
  call_dense(op, stack);
  return stack->back().toTensor();
}

at::Tensor convert_source(const c10::OperatorHandle& op, Stack* stack, const at::Tensor& self) {
  // A tiny tensor shows what the op would do to the real one, whichever overload this is.
  const at::Tensor probe =
      at::zeros(std::vector<int64_t>(self.dim(), 1), self.options().requires_grad(false));
  const at::Tensor converted = call_on(op, stack, probe);
  if (converted.is_same(probe)) return self;
  if (!converted.is_floating_point()) {
    return read_dense(self, op.schema().name()).to(converted.options());
  }
  return make_virtual(converted.device() == self.device() ? self : converted, self.sizes(),
                      self.strides(), converted.scalar_type(), *source_of(self));
}

at::Tensor convert_stored(const c10::OperatorHandle& op, Stack* stack, const at::Tensor& self) {
  Source source = *source_of(self);
  const at::Tensor stored = stored_values(self);
  at::Tensor converted = call_on(op, stack, stored);
  if (converted.is_same(stored)) return self;
  if (source.mask.defined() && !converted.is_alias_of(stored)) {
    source.mask = source.mask.to(converted.device());
    source.hidden = source.hidden.to(converted.device(), converted.scalar_type(),
                                     /*non_blocking=*/false, /*copy=*/true);
  }
  set_source(converted, std::move(source));
  return converted;
}

/// `to`, `clone` and `detach`, through which `Module::to` and `Module::clone` go, keep the source.
void convert(const c10::OperatorHandle& op, Stack* stack) {
  const at::Tensor self = arguments_of(op, stack)[0].toTensor();
  if (source_of(self) == nullptr) return call_dense(op, stack);
  at::Tensor result =
      (source_of(self)->has_storage() ? convert_stored : convert_source)(op, stack, self);
  stack->back() = std::move(result);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, DeferredInit, library) {
  register_boxed<&transpose>(library, {"t", "transpose.int"});
  register_boxed<&permute>(library, {"permute"});
  register_boxed<&slice>(library, {"slice.Tensor"});
  register_boxed<&split>(library, {"split.Tensor", "split.sizes", "split_with_sizes"});
  register_boxed<&decompose>(library, {"narrow", "chunk", "mT", "numpy_T", "type_as"});
  register_boxed<&convert>(
      library, {"to.dtype", "to.device", "to.dtype_layout", "to.other", "clone", "detach"});
}

}  // namespace torchsmash
