// Helpers for the op handlers of virtual weights.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <optional>
#include <string_view>

#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {

/// The packed or observed matrix behind `tensor`, and which part of it `tensor` shows.
std::optional<MatrixView> as_matrix_view(const at::Tensor& tensor);

/// Whether any argument is such a matrix, or a list that holds one.
bool has_matrix_view(std::span<const c10::IValue> arguments);

/// Tells the weight's observer, if it has one.
void notify(const at::Tensor& weight, const WeightUse& use);

/// Returns the values of `tensor` for an op without a fused kernel, and counts a dense read of a
/// packed weight.
at::Tensor read_dense(const at::Tensor& tensor);

/// Notifies the weight's observer that `op` reads it, and returns `read_dense(tensor)`.
at::Tensor read_dense(const at::Tensor& tensor, std::string_view op);

/// Runs any op on the dense values of its arguments.
void call_dense(const c10::OperatorHandle& op, c10::Stack* stack);

/// Runs LibTorch's own decomposition of an op, so that its inner ops are dispatched one by one. Use
/// it only for ops that never touch the memory of a weight themselves.
void decompose(const c10::OperatorHandle& op, c10::Stack* stack);

/// The op's arguments, which are the top of the stack.
std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op, c10::Stack* stack);

/// Ends an op by replacing its arguments with `result`.
void return_value(const c10::OperatorHandle& op, c10::Stack* stack, c10::IValue result);

/// Registers a boxed handler for each of the named ops.
template <auto kHandler>
void register_boxed(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names)
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<kHandler>());
}

}  // namespace torchsmash
