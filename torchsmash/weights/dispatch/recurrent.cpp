// Decomposes recurrent ops into the matmuls that layers.cpp handles.
#include <ATen/ATen.h>
#include <torch/library.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/weights/dispatch/dispatch.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {
namespace {

using at::Tensor;
using c10::Stack;

/// Only packed or observed weights run step by step. Masked weights alone are better read once.
void recurrent(const c10::OperatorHandle& op, Stack* stack) {
  (has_matrix_view(arguments_of(op, stack)) ? decompose : call_dense)(op, stack);
}

/// On a GPU, LibTorch hands the weights for a `PackedSequence` to cuDNN whole.
void packed_sequence(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = arguments_of(op, stack);  // data, batch sizes, states, weights, ...
  if (arguments[0].toTensor().is_cpu()) return recurrent(op, stack);
  for (const Tensor& weight : arguments[3].toTensorVector()) {
    if (is_packed(weight) && !source_of(weight)->packed->is_linear())
      fail(
          "on a GPU, a PackedSequence would lose this layer's input range, thresholds or corrected "
          "bias; pad it instead");
  }
  call_dense(op, stack);
}

enum class Recurrence { kLstm, kGru, kTanh, kRelu };

/// The next hidden state. Only an LSTM has a `cell`, which this advances.
Tensor advance(Recurrence kind, const Tensor& from_input, const Tensor& from_state,
               const Tensor& hidden, Tensor& cell) {
  if (kind == Recurrence::kGru) {
    const std::vector<Tensor> x = from_input.chunk(3, -1);
    const std::vector<Tensor> h = from_state.chunk(3, -1);
    const Tensor fresh = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh();
    return fresh + (x[1] + h[1]).sigmoid() * (hidden - fresh);
  }
  const Tensor sum = from_input + from_state;
  if (kind != Recurrence::kLstm) return kind == Recurrence::kTanh ? sum.tanh() : sum.relu();
  const std::vector<Tensor> gates = sum.chunk(4, -1);
  cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return gates[3].sigmoid() * cell.tanh();
}

/// One layer in one direction, over `x` [time, batch, features]. Advances `hidden` and `cell`.
/// `weights` are those of input and state, then their biases if any, then a projection if any.
Tensor run_pass(Recurrence kind, const Tensor& x, at::TensorList weights, bool backward,
                Tensor& hidden, Tensor& cell) {
  const bool has_biases = weights.size() >= 4;
  const Tensor from_input = at::linear(x, weights[0], has_biases ? weights[2] : Tensor());
  std::vector<Tensor> outputs(x.size(0));
  for (int64_t step = 0; step < x.size(0); ++step) {
    const int64_t t = backward ? x.size(0) - 1 - step : step;
    hidden =
        advance(kind, from_input[t],
                at::linear(hidden, weights[1], has_biases ? weights[3] : Tensor()), hidden, cell);
    if (weights.size() % 2 == 1) hidden = at::linear(hidden, weights.back());
    outputs[t] = hidden;
  }
  return at::stack(outputs);
}

/// LibTorch's own layers hand the weights to oneDNN or cuDNN whole.
template <Recurrence kKind>
void whole_sequence(const c10::OperatorHandle& op, Stack* stack) {
  // input, states, weights, has_biases, num_layers, dropout, train, bidirectional, batch_first
  const auto arguments = arguments_of(op, stack);
  Tensor x = arguments[0].toTensor();
  if (!has_matrix_view(arguments) || x.dim() != 3 || x.numel() == 0) return call_dense(op, stack);
  const std::vector<Tensor> weights = arguments[2].toTensorVector();
  constexpr bool kHasCell = kKind == Recurrence::kLstm;
  std::vector<Tensor> hidden =
      (kHasCell ? arguments[1].toTensorVector().at(0) : arguments[1].toTensor()).unbind();
  std::vector<Tensor> cell = kHasCell ? arguments[1].toTensorVector().at(1).unbind() : hidden;
  const size_t directions = arguments[7].toBool() ? 2 : 1;
  const size_t passes = arguments[4].toInt() * directions;
  TORCH_CHECK(passes > 0 && hidden.size() == passes && cell.size() == passes &&
                  weights.size() >= 2 * passes,
              op.schema().name(), ": the states and weights do not fit the number of layers");
  const size_t each = weights.size() / passes;
  const bool batch_first = arguments[8].toBool();

  if (batch_first) x = x.transpose(0, 1);
  for (size_t first = 0; first < passes; first += directions) {
    if (first > 0) x = at::dropout(x, arguments[5].toDouble(), arguments[6].toBool());
    std::vector<Tensor> outputs;
    for (size_t i = first; i < first + directions; ++i) {
      outputs.push_back(run_pass(kKind, x, at::TensorList(weights).slice(i * each, each), i > first,
                                 hidden[i], cell[i]));
    }
    x = at::cat(outputs, -1);
  }
  return_value(op, stack, batch_first ? x.transpose(0, 1) : x);
  stack->emplace_back(at::stack(hidden));
  if (kHasCell) stack->emplace_back(at::stack(cell));
}

/// Otherwise a recurrent module that is moved to a GPU would ask for its weights' memory.
bool cudnn_is_acceptable(const Tensor& tensor) {
  const BelowVirtualWeights below;
  return !is_packed(tensor) && at::cudnn_is_acceptable(tensor);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, DeferredInit, library) {
  register_boxed<&whole_sequence<Recurrence::kLstm>>(library, {"lstm.input"});
  register_boxed<&whole_sequence<Recurrence::kGru>>(library, {"gru.input"});
  register_boxed<&whole_sequence<Recurrence::kTanh>>(library, {"rnn_tanh.input"});
  register_boxed<&whole_sequence<Recurrence::kRelu>>(library, {"rnn_relu.input"});
  library.impl("cudnn_is_acceptable", &torchsmash::cudnn_is_acceptable);
  register_boxed<&packed_sequence>(library,
                                   {"lstm.data", "gru.data", "rnn_tanh.data", "rnn_relu.data"});
  register_boxed<&recurrent>(library, {"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"});
}

}  // namespace torchsmash
