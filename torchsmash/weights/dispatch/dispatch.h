// What the handlers of ops on virtual weights share.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string_view>

#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {

/// The packed or observed matrix behind `tensor`, and which part of it `tensor` shows.
std::optional<MatrixView> as_matrix_view(const at::Tensor& tensor);

/// Tells the weight's observer, if it has one.
void notify(const at::Tensor& weight, const WeightUse& use);

/// The values of `tensor` for an op that no kernel takes. Counts a dense read of a packed weight.
at::Tensor read_dense(const at::Tensor& tensor);

/// The same, for a read that observers have not been told of yet.
at::Tensor read_dense(const at::Tensor& tensor, std::string_view op);

/// Runs any op on the dense values of its arguments.
void call_dense(const c10::OperatorHandle& op, c10::Stack* stack);

/// Runs LibTorch's own decomposition of an op, whose parts then meet the weight one by one.
/// Only for ops that never touch the memory of a weight themselves.
void decompose(const c10::OperatorHandle& op, c10::Stack* stack);

/// The op's arguments, which are the top of the stack.
std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op, c10::Stack* stack);

/// Ends an op by replacing its arguments with `result`.
void return_value(const c10::OperatorHandle& op, c10::Stack* stack, c10::IValue result);

/// A list of `int` or `SymInt`.
std::vector<int64_t> to_integers(const c10::IValue& list);

}  // namespace torchsmash
