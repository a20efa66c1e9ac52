// Decomposes PyTorch's fused attention ops into the matmuls that layers.cpp handles.
#include <ATen/ATen.h>
#include <torch/library.h>

#include <cmath>

#include "torchsmash/weights/dispatch/dispatch.h"

namespace torchsmash {
namespace {

using at::Tensor;
using c10::IValue;
using c10::Stack;

/// The places that may be attended to, ready to broadcast over [batch, heads, queries, keys].
/// Mask type 0 is [queries, keys], and type 1 is [batch, keys].
std::optional<Tensor> allowed_by(const IValue& mask, const IValue& type) {
  if (mask.isNone() || !mask.toTensor().defined()) return std::nullopt;
  const Tensor allowed = mask.toTensor().eq(0);
  return allowed.dim() == 2 && (type.isNone() || type.toInt() != 0)
             ? allowed.unsqueeze(1).unsqueeze(1)
             : allowed;
}

/// `weights` are the joint input projection and its bias, then the output projection and its bias.
/// Sets `scores`, unless it is null, to the attention of each head.
Tensor attend(const std::array<Tensor, 3>& inputs, int64_t heads, std::span<const IValue> weights,
              const std::optional<Tensor>& allowed, Tensor* scores) {
  std::vector<Tensor> parts;
  if (inputs[0].is_same(inputs[1]) && inputs[0].is_same(inputs[2])) {
    parts = at::linear(inputs[0], weights[0].toTensor(), weights[1].toTensor()).chunk(3, -1);
  } else {
    for (size_t i = 0; i < inputs.size(); ++i) {
      parts.push_back(at::linear(inputs.at(i), weights[0].toTensor().chunk(3)[i],
                                 weights[1].toTensor().chunk(3)[i]));
    }
  }
  for (Tensor& part : parts) part = part.unflatten(-1, {heads, -1}).transpose(1, 2);
  Tensor mixed;
  if (scores == nullptr) {
    mixed = at::scaled_dot_product_attention(parts[0], parts[1], parts[2], allowed);
  } else {
    *scores = parts[0].matmul(parts[1].mT()) / std::sqrt(parts[0].size(-1));
    if (allowed) scores->masked_fill_(allowed->logical_not(), -INFINITY);
    *scores = scores->softmax(-1);
    mixed = scores->matmul(parts[2]);
  }
  return at::linear(mixed.transpose(1, 2).flatten(2), weights[2].toTensor(), weights[3].toTensor());
}

void attention(const c10::OperatorHandle& op, Stack* stack) {
  // query, key, value, width, heads, four weights, mask, need_weights, average, mask type
  const auto arguments = arguments_of(op, stack);
  const std::array inputs = {arguments[0].toTensor(), arguments[1].toTensor(),
                             arguments[2].toTensor()};
  if (!has_matrix_view(arguments) || inputs[0].is_nested() || inputs[0].dim() != 3)
    return call_dense(op, stack);
  Tensor scores;
  const Tensor output =
      attend(inputs, arguments[4].toInt(), arguments.subspan(5, 4),
             allowed_by(arguments[9], arguments[12]), arguments[10].toBool() ? &scores : nullptr);
  if (scores.defined() && arguments[11].toBool()) scores = scores.mean(1);
  return_value(op, stack, output);
  stack->emplace_back(scores);
}

/// The arguments are the input, width, heads, four weights of attention, use_gelu, norm_first, eps,
/// a weight and a bias for each of two norms and two linear layers, the mask and its type.
Tensor encode(Tensor x, std::span<const IValue> arguments) {
  const auto tensor = [&](size_t i) { return arguments[i].toTensor(); };
  const auto residual = [&](size_t norm, const auto& block) {
    const auto normalized = [&](const Tensor& y) {
      return at::layer_norm(y, {y.size(-1)}, tensor(norm), tensor(norm + 1),
                            arguments[9].toDouble());
    };
    x = arguments[8].toBool() ? x + block(normalized(x)) : normalized(x + block(x));
  };
  residual(10, [&](const Tensor& y) {
    return attend({y, y, y}, arguments[2].toInt(), arguments.subspan(3, 4),
                  allowed_by(arguments[18], arguments[19]), nullptr);
  });
  residual(12, [&](const Tensor& y) {
    const Tensor hidden = at::linear(y, tensor(14), tensor(15));
    return at::linear(arguments[7].toBool() ? at::gelu(hidden) : hidden.relu(), tensor(16),
                      tensor(17));
  });
  return x;
}

void encoder_layer(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const Tensor x = arguments[0].toTensor();
  if (!has_matrix_view(arguments) || x.dim() != 3) return call_dense(op, stack);
  if (!x.is_nested()) return return_value(op, stack, encode(x, arguments));
  // TransformerEncoder nests a padded batch.
  std::vector<Tensor> sequences = x.unbind();
  for (Tensor& sequence : sequences) sequence = encode(sequence.unsqueeze(0), arguments)[0];
  return_value(op, stack, at::_nested_tensor_from_tensor_list(sequences));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, DeferredInit, library) {
  register_boxed<&attention>(library, {"_native_multi_head_attention"});
  register_boxed<&encoder_layer>(library, {"_transformer_encoder_layer_fwd"});
}

}  // namespace torchsmash
