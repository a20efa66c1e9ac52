#include "torchsmash/graph/optimized/epilogue.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/InferSize.h>

#include <cmath>
#include <map>
#include <numeric>

#include "torchsmash/graph/op_table.h"
#include "torchsmash/graph/optimized/dataflow.h"
#include "torchsmash/weights/packed/cpu_convolution.h"
#include "torchsmash/weights/packed/output_memory.h"

namespace torchsmash {
namespace {

using kernels::Activation;

constexpr std::string_view kBatchNorms = "batch_norm _native_batch_norm_legit_no_training";

/// Returns the activation with its default parameters, or null.
const Activation* find_activation(std::string_view op) {
  using enum Activation::Kind;
  static const std::map<std::string_view, Activation> table = {
      {"relu", {kClamp, 0, INFINITY}},
      {"relu6", {kClamp, 0, 6}},
      {"hardtanh", {kClamp, -INFINITY, INFINITY}},
      {"clamp", {kClamp, -INFINITY, INFINITY}},
      {"leaky_relu", {kLeakyRelu}},
      {"gelu", {kGelu}},
      {"silu", {kSilu}},
      {"sigmoid", {kSigmoid}},
      {"hardswish", {kHardSwish}},
      {"hardsigmoid", {kHardSigmoid}}};
  const auto found = table.find(op);
  return found == table.end() ? nullptr : &found->second;
}

bool is_real_number(const c10::IValue& value) { return value.isDouble() || value.isInt(); }

std::optional<Activation> activation_of(const Operands& step, Activation activation) {
  if (const c10::IValue method = step["approximate"]; method.isString()) {
    if (method.toStringView() == "none") return activation;
    if (method.toStringView() != "tanh") return std::nullopt;
    return Activation{Activation::Kind::kTanhGelu};
  }
  // The other arguments are a slope, or a lower and an upper bound.
  for (size_t i = 1; i < step.node().operands.size(); ++i) {
    const c10::IValue number = step[i];
    if (number.isNone()) continue;
    if (!is_real_number(number) || !(std::abs(number.toScalar().toDouble()) < 1e38))
      return std::nullopt;
    (i == 1 ? activation.low : activation.high) = number.toScalar().toFloat();
  }
  if (activation.kind == Activation::Kind::kClamp && activation.low > activation.high)
    return std::nullopt;
  return activation;
}

}  // namespace

bool is_reshape(const Node& node) { return is_among(node.op, "view reshape _unsafe_view"); }

bool may_join_epilogue(const Node& node, size_t place) {
  if (!is_aten(node) || std::ranges::any_of(node.schema->arguments(), &c10::Argument::is_out))
    return false;
  const std::string_view op = out_of_place(node.op);
  if (op == "add" || op == "mul") return place < 2;
  return place == 0 && (find_activation(op) != nullptr || is_among(op, kBatchNorms) ||
                        is_reshape(node) || is_among(op, "dropout clone permute"));
}

bool may_start_epilogue(const Node& node) {
  const std::string_view op = out_of_place(node.op);
  return may_join_epilogue(node, 0) &&
         (find_activation(op) != nullptr || is_among(op, kBatchNorms) ||
          (op == "add" && node.schema->overload_name() == "Tensor"));
}

EpilogueBuilder::EpilogueBuilder(at::DimVector sizes, int64_t channel_axis, const at::Tensor& bias)
    : sizes_(std::move(sizes)), channel_axis_(channel_axis), bias_(sizes_[channel_axis]) {
  if (bias.defined()) std::copy_n(bias.data_ptr<float>(), bias_.size(), bias_.begin());
}

void EpilogueBuilder::take_steps(const Graph& body, const Frame& frame, size_t first, Skips skips) {
  for (nodes_ = first; nodes_ < body.nodes.size(); ++nodes_) {
    const Node& node = body.nodes[nodes_];
    const bool is_first_operand =
        nodes_ == 0 || node.operands[0].value == body.nodes[nodes_ - 1].results[0].value;
    if (!take(Operands(node, frame), is_first_operand ? 0 : 1, skips)) return;
  }
}

bool EpilogueBuilder::take(const Operands& step, size_t place, Skips skips) {
  const std::string_view op = out_of_place(step.node().op);
  if (const Activation* usual = find_activation(op)) {
    const std::optional<Activation> activation = activation_of(step, *usual);
    if (!activation || has_activation()) return false;
    epilogue_.activation = *activation;
    return true;
  }
  if (op == "add" || op == "mul") {
    const c10::IValue other = step[1 - place];
    // The result of writing to the other operand has that one's shape and type.
    if (place == 1 && op != step.node().op &&
        !(other.isTensor() && is_plain_float(other.toTensor()) &&
          other.toTensor().sizes() == at::IntArrayRef(sizes_)))
      return false;
    if (op == "mul") return take_factor(other);
    const c10::IValue alpha = step["alpha"];
    return alpha.isScalar() && alpha.toScalar().equal(1) && take_addend(step, 1 - place, skips);
  }
  if (op == "dropout") return step["train"] == false;
  if (op == "clone") return true;
  if (op == "permute") return take_permutation(step);
  return is_reshape(step.node()) ? take_view(step) : take_batch_norm(step);
}

// A linear layer's outputs stay in place under a view that keeps the last axis.
bool EpilogueBuilder::take_view(const Operands& step) {
  const c10::IValue wanted = step[1];
  if (!wanted.isList() || channel_axis_ + 1 != std::ssize(sizes_)) return false;
  at::DimVector sizes;
  for (const c10::IValue& size : wanted.toListRef()) sizes.push_back(size.toInt());
  sizes = at::infer_size_dv(sizes, c10::multiply_integers(sizes_));
  if (sizes.empty() || sizes.back() != sizes_.back()) return false;
  sizes_ = sizes;
  channel_axis_ = std::ssize(sizes) - 1;
  return true;
}

// They also stay in place if only the channels' axis moves, as that is last in memory anyway.
bool EpilogueBuilder::take_permutation(const Operands& step) {
  const c10::IValue order = step[1];
  const int64_t axes = std::ssize(sizes_);
  if (!order.isList() || std::ssize(order.toListRef()) != axes || axes < 3) return false;
  at::DimVector wanted;
  for (const c10::IValue& axis : order.toListRef()) wanted.push_back(axis.toInt());
  at::DimVector channels_first(axes);
  std::iota(channels_first.begin(), channels_first.end(), 0);
  std::rotate(channels_first.begin() + 1, channels_first.end() - 1, channels_first.end());
  if (channel_axis_ + 1 != axes || wanted != channels_first) return false;
  std::rotate(sizes_.begin() + 1, sizes_.end() - 1, sizes_.end());
  channel_axis_ = 1;
  return true;
}

bool EpilogueBuilder::take_batch_norm(const Operands& step) {
  const c10::IValue training = step["training"];
  if (!is_affine() || channel_axis_ != 1 || (training.isBool() && training.toBool())) return false;
  const std::array parts = {step.tensor("running_mean"), step.tensor("running_var"),
                            step.tensor("weight"), step.tensor("bias")};
  std::array<const float*, 4> floats = {};
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i >= 2 && !parts[i].defined()) continue;
    if (!is_float_vector(parts[i], std::ssize(bias_))) return false;
    floats[i] = parts[i].data_ptr<float>();
  }
  const auto [mean, variance, weight, shift] = floats;
  const auto epsilon = static_cast<float>(step["eps"].toDouble());
  scales_.resize(bias_.size(), 1);
  active_kernels().fold_batch_norm({mean, variance, weight, shift, epsilon}, scales_, bias_.data());
  return true;
}

std::vector<float> EpilogueBuilder::per_channel(const c10::IValue& operand) const {
  const auto repeated = [&](float value) { return std::vector<float>(bias_.size(), value); };
  if (is_real_number(operand)) return repeated(static_cast<float>(operand.toScalar().toDouble()));
  if (!operand.isTensor()) return {};
  const at::Tensor& tensor = operand.toTensor();
  if (tensor.dim() == 0 && tensor.is_cpu() && !tensor.is_complex())
    return repeated(static_cast<float>(tensor.item<double>()));
  const int64_t axis = channel_axis_ - (std::ssize(sizes_) - tensor.dim());
  if (!is_plain_float(tensor) || tensor.dim() > std::ssize(sizes_) || axis < 0 ||
      tensor.numel() != std::ssize(bias_) || tensor.size(axis) != tensor.numel() ||
      !tensor.is_contiguous())
    return {};
  return {tensor.data_ptr<float>(), tensor.data_ptr<float>() + tensor.numel()};
}

bool EpilogueBuilder::take_factor(const c10::IValue& factor) {
  const std::vector<float> factors = per_channel(factor);
  // An infinite factor cannot be distributed over the sums and the bias.
  if (!is_affine() || factors.empty() ||
      !std::ranges::all_of(factors, [](float one) { return std::isfinite(one); }))
    return false;
  scales_.resize(bias_.size(), 1);
  std::ranges::transform(scales_, factors, scales_.begin(), std::multiplies());
  std::ranges::transform(bias_, factors, bias_.begin(), std::multiplies());
  return true;
}

bool EpilogueBuilder::take_addend(const Operands& step, size_t place, Skips skips) {
  const c10::IValue addend = step[place];
  if (const std::vector<float> terms = per_channel(addend); !terms.empty() && !has_activation()) {
    std::ranges::transform(bias_, terms, bias_.begin(), std::plus());
    return true;
  }
  if (residual_operand_ != nullptr || !set_residual(addend, skips)) return false;
  residual_operand_ = &step.node().operands[place];
  epilogue_.adds_residual_last = has_activation();
  return true;
}

bool EpilogueBuilder::set_residual(const c10::IValue& given, Skips skips) {
  if (!given.isTensor()) return false;
  epilogue_.residual = nullptr;
  epilogue_.code_residual = {};
  const StaticLink* const skip = StaticLink::standing_in(given.toTensor(), skips);
  return skip == nullptr ? set_floats(given.toTensor()) : set_codes(*skip);
}

bool EpilogueBuilder::set_codes(const StaticLink& skip) {
  if (channel_axis_ != 1 || skip.stand_in.sizes() != at::IntArrayRef(sizes_)) return false;
  residual_ = skip.codes;
  residual_steps_ = skip.quantizer(sizes_[1]).steps();
  epilogue_.code_residual = {residual_.data_ptr<uint8_t>(), residual_steps_.data(),
                             skip.reader->transform().range.zero_point};
  return true;
}

bool EpilogueBuilder::set_floats(const at::Tensor& given) {
  if (!is_plain_float(given) || !at::is_expandable_to(given.sizes(), sizes_)) return false;
  const at::Tensor whole = given.sizes() == at::IntArrayRef(sizes_) ? given : given.expand(sizes_);
  residual_ = channel_axis_ + 1 == whole.dim() ? whole.contiguous() : to_channels_last(whole);
  epilogue_.residual = residual_.data_ptr<float>();
  return true;
}

at::Tensor empty_channels_last(at::IntArrayRef sizes, int64_t channel_axis) {
  at::DimVector stored(sizes);
  std::rotate(stored.begin() + channel_axis, stored.begin() + channel_axis + 1, stored.end());
  at::Tensor y = empty_output(stored);
  at::DimVector strides(y.strides());
  std::rotate(strides.begin() + channel_axis, strides.end() - 1, strides.end());
  y.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, at::IntArrayRef(strides));
  return y;
}

kernels::Output EpilogueBuilder::output(Range rows, const at::Tensor& result) const {
  float* const y = result.defined() ? result.data_ptr<float>() : nullptr;
  kernels::Output out = {rows, bias_.data(), y, std::ssize(bias_), 0, 1, epilogue_};
  out.epilogue.scales = scales_.empty() ? nullptr : scales_.data();
  return out;
}

}  // namespace torchsmash
