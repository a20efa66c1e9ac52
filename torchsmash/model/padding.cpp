#include "torchsmash/model/padding.h"

#include <ATen/TensorOperators.h>

namespace torchsmash {
namespace {

bool holds(const at::Tensor& flags) { return flags.all().item<bool>(); }

/// Token types are zeros and ones too, but they start with a zero, and mark varying tokens.
bool looks_like_a_mask(const at::Tensor& ones, const at::Tensor& first_input) {
  if (first_input.dim() < 2 || first_input.sizes().slice(0, 2) != ones.sizes() ||
      !holds(ones.any(1)))
    return false;
  if (holds(ones.slice(1, 1).le(ones.slice(1, 0, -1)))) return true;
  const at::Tensor filler = first_input.cpu().index({ones.logical_not()});
  return filler.size(0) > 1 && holds(filler.eq(filler[0]));
}

/// Returns the input as a mask of non-padding positions, or an undefined tensor if it is no mask.
at::Tensor mask_in(const at::Tensor& input, const std::string& name, const at::Tensor& first) {
  if (!input.defined() || input.dim() != 2 || input.numel() == 0 ||
      input.layout() != at::kStrided || !holds(input.eq(0) | input.eq(1)))
    return {};
  at::Tensor ones = input.ne(0).cpu();
  const auto is_called = [&](const char* part) { return name.find(part) != std::string::npos; };
  if (is_called("attention_mask")) return ones;
  if (is_called("padding_mask")) return ones.logical_not();
  const bool may_be_one = !input.is_same(first) && !is_called("type") && !is_called("segment") &&
                          (!input.is_floating_point() || is_called("mask"));
  return may_be_one && looks_like_a_mask(ones, first) ? ones : at::Tensor();
}

/// A text's last token is real, although no next token labels it.
at::Tensor mask_from_labels(const at::Tensor& labels, const at::Tensor& first_input) {
  at::Tensor mask = labels.ne(kIgnoredLabel);
  if (first_input.is_floating_point() || first_input.sizes() != labels.sizes()) return mask;
  const at::Tensor follows = labels.slice(1, 0, -1).eq(first_input.cpu().slice(1, 1));
  if (holds(follows.eq(mask.slice(1, 0, -1)))) mask.slice(1, 1).logical_or_(follows);
  return mask;
}

}  // namespace

Padding::Padding(const Model& model, const Batch& batch) {
  if (batch.inputs.empty() || !batch.inputs[0].defined()) return;
  std::vector<std::string> names = model.input_names();
  names.resize(batch.inputs.size());
  for (size_t i = 0; i < names.size(); ++i) {
    at::Tensor mask = mask_in(batch.inputs[i], names[i], batch.inputs[0]);
    if (mask.defined()) masks_.push_back(std::move(mask));
  }
  const at::Tensor& labels = batch.labels;
  if (labels.defined() && labels.dim() == 2 && labels.size(1) > 1 && !labels.is_floating_point())
    masks_.push_back(mask_from_labels(labels.to(at::kCPU, at::kLong), batch.inputs[0]));
}

at::Tensor Padding::flags_for(at::IntArrayRef positions) const {
  at::Tensor flags;
  // Where several masks fit, a position that any of them calls real is kept.
  for (const at::Tensor& mask : masks_) {
    for (const at::Tensor& arranged : {mask, mask.t(), mask.flatten()}) {
      if (arranged.sizes() != positions) continue;
      flags = flags.defined() ? flags | arranged : arranged;
      break;
    }
  }
  return flags.defined() && !holds(flags) && flags.any().item<bool>() ? flags : at::Tensor();
}

at::Tensor Padding::flags_for_output(const at::Tensor& output, int64_t whole_axes) const {
  if (output.dim() < 2 + whole_axes) return {};
  const at::Tensor flags = flags_for(output.sizes().slice(0, 2));
  return flags.defined() ? flags.to(output.device()) : flags;
}

at::Tensor Padding::real_part(const at::Tensor& output, int64_t whole_axes) const {
  const at::Tensor flags = flags_for_output(output, whole_axes);
  return flags.defined() ? output.index({flags}) : output;
}

at::Tensor Padding::cleared(const at::Tensor& gradient) const {
  at::Tensor flags = flags_for_output(gradient, 1);
  if (!flags.defined()) return gradient;
  while (flags.dim() < gradient.dim()) flags = flags.unsqueeze(-1);
  return gradient.masked_fill(flags.logical_not(), 0);
}

}  // namespace torchsmash
