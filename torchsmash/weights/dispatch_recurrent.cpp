// Recurrent ops, taken apart into the products that dispatch_layers.cpp handles.
#include <ATen/ATen.h>
#include <torch/library.h>

#include "torchsmash/weights/dispatch.h"

namespace torchsmash {
namespace {

using at::Tensor;
using torch::jit::Stack;

/// Masked weights alone are better read once than at every time step.
bool runs_by_steps(std::span<const c10::IValue> arguments) {
  const auto is_view = [](const Tensor& tensor) { return as_matrix_view(tensor).has_value(); };
  const auto holds_view = [&](const c10::IValue& value) {
    return value.isTensorList() ? std::ranges::any_of(value.toTensorVector(), is_view)
                                : value.isTensor() && is_view(value.toTensor());
  };
  return arguments[0].toTensor().is_cpu() && std::ranges::any_of(arguments, holds_view);
}

void recurrent(const c10::OperatorHandle& op, Stack* stack) {
  (runs_by_steps(arguments_of(op, stack)) ? decompose : call_dense)(op, stack);
}

/// One layer in one direction, over `x` [time, batch, features]. Advances `hidden` and `cell`.
/// `weights` are those of input and state, then their biases if any, then a projection if any.
Tensor lstm_pass(const Tensor& x, at::TensorList weights, bool backward, Tensor& hidden,
                 Tensor& cell) {
  const bool has_biases = weights.size() >= 4;
  const Tensor from_input = at::linear(x, weights[0], has_biases ? weights[2] : Tensor());
  std::vector<Tensor> outputs(x.size(0));
  for (int64_t step = 0; step < x.size(0); ++step) {
    const int64_t t = backward ? x.size(0) - 1 - step : step;
    const std::vector<Tensor> gates =
        (from_input[t] + at::linear(hidden, weights[1], has_biases ? weights[3] : Tensor()))
            .chunk(4, -1);
    cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
    hidden = gates[3].sigmoid() * cell.tanh();
    if (weights.size() % 2 == 1) hidden = at::linear(hidden, weights.back());
    outputs[t] = hidden;
  }
  return at::stack(outputs);
}

/// LibTorch's own LSTM hands the weights to oneDNN whole.
void lstm(const c10::OperatorHandle& op, Stack* stack) {
  // input, states, weights, has_biases, num_layers, dropout, train, bidirectional, batch_first
  const auto arguments = arguments_of(op, stack);
  Tensor x = arguments[0].toTensor();
  if (!runs_by_steps(arguments) || x.dim() != 3 || x.numel() == 0) return call_dense(op, stack);
  const std::vector<Tensor> weights = arguments[2].toTensorVector();
  std::vector<Tensor> hidden = arguments[1].toTensorVector().at(0).unbind();
  std::vector<Tensor> cell = arguments[1].toTensorVector().at(1).unbind();
  const size_t directions = arguments[7].toBool() ? 2 : 1;
  const size_t passes = arguments[4].toInt() * directions;
  TORCH_CHECK(passes > 0 && hidden.size() == passes && cell.size() == passes &&
                  weights.size() >= 2 * passes,
              "lstm: the states and weights do not fit the number of layers");
  const size_t each = weights.size() / passes;
  const bool batch_first = arguments[8].toBool();

  if (batch_first) x = x.transpose(0, 1);
  for (size_t first = 0; first < passes; first += directions) {
    if (first > 0) x = at::dropout(x, arguments[5].toDouble(), arguments[6].toBool());
    std::vector<Tensor> outputs;
    for (size_t i = first; i < first + directions; ++i) {
      outputs.push_back(lstm_pass(x, at::TensorList(weights).slice(i * each, each), i > first,
                                  hidden[i], cell[i]));
    }
    x = at::cat(outputs, -1);
  }
  return_value(op, stack, batch_first ? x.transpose(0, 1) : x);
  torch::jit::push(*stack, at::stack(hidden), at::stack(cell));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, DeferredInit, library) {
  using torch::CppFunction;
  library.impl("lstm.input", CppFunction::makeFromBoxedFunction<&lstm>());
  for (const char* name :
       {"lstm.data", "gru.input", "gru.data", "rnn_tanh.input", "rnn_tanh.data", "rnn_relu.input",
        "rnn_relu.data", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"}) {
    library.impl(name, CppFunction::makeFromBoxedFunction<&recurrent>());
  }
}

}  // namespace torchsmash
