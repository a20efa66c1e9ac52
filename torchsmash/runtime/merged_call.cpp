#include "torchsmash/runtime/merged_call.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <functional>
#include <optional>

#include "torchsmash/base/fail.h"

namespace torchsmash {
namespace {

int64_t shared_size(const CallInputs& inputs, int64_t axis) {
  std::optional<int64_t> size;
  for (const at::Tensor& input : inputs) {
    if (!input.defined() || (axis > 0 && input.dim() <= axis)) continue;
    if (input.dim() == 0 || size.value_or(input.size(axis)) != input.size(axis)) return 0;
    size = input.size(axis);
  }
  return size.value_or(0);
}

/// A number in an output may depend on all samples, so it cannot be shared out.
void check_has_samples(const c10::IValue& output) {
  if (output.isTuple()) {
    std::ranges::for_each(output.toTupleRef().elements(), check_has_samples);
  } else if (output.isList()) {
    std::ranges::for_each(output.toListRef(), check_has_samples);
  } else if (output.isGenericDict()) {
    for (const auto& item : output.toGenericDict()) check_has_samples(item.value());
  } else if (!output.isNone() && !output.isTensor()) {
    fail("an output of type {} has no samples", output.tagKind());
  }
}

std::vector<at::Tensor> tensors_in(const c10::IValue& output) {
  check_has_samples(output);
  std::vector<at::Tensor> tensors;
  map_tensors(output, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

}  // namespace

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (value.isTuple()) {
    std::vector<c10::IValue> items;
    for (const c10::IValue& item : value.toTupleRef().elements())
      items.push_back(map_tensors(item, change));
    return c10::ivalue::Tuple::createNamed(std::move(items), value.toTupleRef().type());
  }
  if (value.isList()) {
    const c10::impl::GenericList items(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) items.push_back(map_tensors(item, change));
    return items;
  }
  if (!value.isGenericDict()) return value;
  const c10::impl::GenericDict items = value.toGenericDict().copy();
  for (const auto& item : items) item.setValue(map_tensors(item.value(), change));
  return items;
}

int64_t samples_in_call(const CallInputs& inputs) { return shared_size(inputs, 0); }

int64_t length_of_call(const CallInputs& inputs) { return shared_size(inputs, 1); }

bool can_merge(const CallInputs& first, const CallInputs& second, bool pads) {
  if (samples_in_call(first) == 0 || samples_in_call(second) == 0) return false;
  const int64_t free_axes = pads && length_of_call(first) > 0 && length_of_call(second) > 0 ? 2 : 1;
  return std::ranges::equal(first, second, [&](const at::Tensor& a, const at::Tensor& b) {
    if (!a.defined() || !b.defined()) return a.defined() == b.defined();
    const int64_t skipped = std::min(free_axes, a.dim());
    return a.dim() == b.dim() && a.options().type_equal(b.options()) && a.device() == b.device() &&
           a.sizes().slice(skipped) == b.sizes().slice(skipped);
  });
}

size_t count_much_shorter(std::span<const CallInputs* const> calls) {
  // A pass over the weights takes about as long as this many tokens do, for each thread.
  constexpr int64_t kTokensOfRun = 16;
  // The positions may be far cheaper than tokens, as those of a sound are.
  constexpr int64_t kMinShare = 8;
  // On a GPU a small batch takes hardly less time than a large one.
  if (std::ranges::any_of(*calls[0],
                          [](const at::Tensor& x) { return x.defined() && !x.is_cpu(); }))
    return 0;
  const int64_t longest = length_of_call(*calls.back());
  int64_t samples = 0;
  int64_t most_saved = 0;
  size_t count = 0;
  for (size_t i = 0; i < calls.size(); ++i) {
    samples += samples_in_call(*calls[i]);
    const int64_t saved = samples * (longest - length_of_call(*calls[i]));
    if (saved <= most_saved) continue;
    most_saved = saved;
    count = i + 1;
  }
  const int64_t cost =
      std::max(kTokensOfRun * at::get_num_threads(), samples * longest / kMinShare);
  return most_saved > cost ? count : 0;
}

CallInputs merge_calls(std::span<const CallInputs* const> calls) {
  CallInputs merged = *calls[0];
  for (size_t i = 0; i < merged.size(); ++i) {
    if (!merged[i].defined()) continue;
    std::vector<int64_t> shape = merged[i].sizes().vec();
    for (const CallInputs* call : calls.subspan(1)) {
      shape[0] += (*call)[i].size(0);
      if (shape.size() > 1) shape[1] = std::max(shape[1], (*call)[i].size(1));
    }
    merged[i] = merged[i].new_zeros(shape);
    int64_t first = 0;
    for (const CallInputs* call : calls) {
      const at::Tensor& input = (*call)[i];
      const at::Tensor place = merged[i].narrow(0, first, input.size(0));
      (input.dim() > 1 ? place.narrow(1, 0, input.size(1)) : place).copy_(input);
      first += input.size(0);
    }
  }
  return merged;
}

bool OutputForm::covers(const CallInputs& shortest, const CallInputs& merged,
                        const c10::IValue& merged_output) const {
  const auto fits = [&](const at::Tensor& tensor, std::vector<int64_t> shape) {
    std::ranges::replace(shape, kLength, length_of_call(merged));
    return tensor.dim() > 0 && tensor.sizes().slice(1) == shape;
  };
  return length_of_call(shortest) >= least_length &&
         std::ranges::equal(tensors_in(merged_output), sample_shapes, fits);
}

OutputForm compare_outputs(const CallInputs& alone, const c10::IValue& alone_output,
                           const CallInputs& merged, const c10::IValue& merged_output) {
  const std::vector<at::Tensor> small = tensors_in(alone_output);
  const std::vector<at::Tensor> large = tensors_in(merged_output);
  if (!std::ranges::equal(small, large, {}, &at::Tensor::dim, &at::Tensor::dim))
    fail("the outputs change with the batch");
  OutputForm form{.sample_shapes = {}, .least_length = length_of_call(alone)};
  for (size_t i = 0; i < small.size(); ++i) {
    const auto follows = [&](int64_t axis, int64_t input_axis) {
      return small[i].size(axis) == shared_size(alone, input_axis) &&
             large[i].size(axis) == shared_size(merged, input_axis);
    };
    if (small[i].dim() == 0 || !follows(0, 0)) fail("an output's first axis is not its samples");
    std::vector<int64_t>& shape = form.sample_shapes.emplace_back(small[i].sizes().slice(1).vec());
    for (int64_t axis = 1; axis < small[i].dim(); ++axis) {
      if (small[i].size(axis) == large[i].size(axis)) continue;
      if (!follows(axis, 1)) fail("an output's length is not that of the inputs");
      shape[axis - 1] = OutputForm::kLength;
    }
  }
  return form;
}

std::vector<c10::IValue> share_out(const c10::IValue& output,
                                   std::span<const CallInputs* const> calls,
                                   const OutputForm* form) {
  check_has_samples(output);
  int64_t total = 0;
  for (const CallInputs* call : calls) total += samples_in_call(*call);
  std::vector<c10::IValue> parts;
  int64_t first = 0;
  for (const CallInputs* call : calls) {
    const int64_t samples = samples_in_call(*call);
    size_t index = 0;
    parts.push_back(map_tensors(output, [&](const at::Tensor& whole) {
      if (whole.dim() == 0 || whole.size(0) != total)
        fail("an output of shape {} has not {} samples", whole.sizes().vec(), total);
      at::Tensor part = whole.narrow(0, first, samples);
      for (int64_t axis = 1; form != nullptr && axis < whole.dim(); ++axis) {
        if (form->sample_shapes[index][axis - 1] == OutputForm::kLength)
          part = part.narrow(axis, 0, length_of_call(*call));
      }
      ++index;
      return part.clone();
    }));
    first += samples;
  }
  return parts;
}

}  // namespace torchsmash
