#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/data/batch.h"

namespace torchsmash {
namespace {

using Samples = std::vector<Batch>;

/// Stacks the parts. With `padding`, they may differ in the length of their first axis.
at::Tensor join(const std::vector<at::Tensor>& parts, std::string_view what,
                std::optional<int64_t> padding) {
  const at::Tensor& first = parts.front();
  const size_t free_axes = padding && first.defined() && first.dim() > 0 ? 1 : 0;
  for (const at::Tensor& part : parts) {
    if (part.defined() != first.defined()) fail("only some samples of a batch have {}", what);
    if (!part.defined()) continue;
    if (part.dim() != first.dim() ||
        part.sizes().slice(free_axes) != first.sizes().slice(free_axes)) {
      fail(
          "{} of shape {} and {} cannot share a batch; use a processor, padding or a batch size of "
          "1",
          what, first.sizes().vec(), part.sizes().vec());
    }
  }
  if (!first.defined()) return first;
  return free_axes == 0
             ? at::stack(parts)
             : at::pad_sequence(parts, /*batch_first=*/true, static_cast<double>(*padding));
}

Batch combine(const Samples& samples, bool pads) {
  if (samples.empty()) fail("a batch needs at least one sample");
  std::vector<std::vector<at::Tensor>> arguments(samples.front().inputs.size());
  std::vector<at::Tensor> labels;
  for (const Batch& sample : samples) {
    if (sample.inputs.size() != arguments.size())
      fail("samples with {} and with {} inputs cannot share a batch", arguments.size(),
           sample.inputs.size());
    for (size_t i = 0; i < arguments.size(); ++i) arguments[i].push_back(sample.inputs[i]);
    labels.push_back(sample.labels);
  }
  Batch batch{.labels = join(labels, "labels", pads ? std::optional(kIgnoredLabel) : std::nullopt)};
  for (const auto& parts : arguments)
    batch.inputs.push_back(join(parts, "inputs", pads ? std::optional<int64_t>(0) : std::nullopt));
  return batch;
}

Batch stack(const Samples& samples) { return combine(samples, /*pads=*/false); }
Batch pad(const Samples& samples) { return combine(samples, /*pads=*/true); }

const at::Tensor& sequence_of(const Batch& sample, int64_t least) {
  if (sample.inputs.empty() || sample.inputs[0].dim() == 0 || sample.inputs[0].size(0) < least)
    fail("each sample must be a sequence of at least {}", least);
  return sample.inputs[0];
}

Batch pad_and_mask(Samples samples) {
  for (Batch& sample : samples)
    sample.inputs.push_back(at::ones({sequence_of(sample, 1).size(0)}, at::kLong));
  return pad(samples);
}

Batch text_generation(Samples samples) {
  for (Batch& sample : samples) {
    const at::Tensor tokens = sequence_of(sample, 2).to(at::kLong);
    sample = {{tokens.slice(0, 0, -1)}, tokens.slice(0, 1)};
  }
  return pad(samples);
}

}  // namespace

Collate::Function Collate::named(std::string_view name) {
  // Pruna's names end in "_collate", and include the last two.
  static const std::vector<std::pair<std::string, Function>> functions = {
      {"stack", stack},
      {"pad", pad},
      {"pad_and_mask", pad_and_mask},
      {"text_generation", text_generation},
      {"image_classification", stack},
      {"question_answering", pad}};
  std::vector<std::string> names;
  for (const auto& [known, function] : functions) {
    if (normalized(name) == known || normalized(name) == known + "_collate") return function;
    names.push_back(known);
  }
  fail_unknown("collate function", name, names);
}

}  // namespace torchsmash
