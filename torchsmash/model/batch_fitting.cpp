#include "torchsmash/model/batch_fitting.h"

#include <ATen/ATen.h>

#include "torchsmash/model/backend.h"
#include "torchsmash/runtime/merged_call.h"

namespace torchsmash {

c10::IValue call_in_fitting_batches(const Model& model, std::vector<at::Tensor> inputs) {
  const int64_t samples = samples_in_call(inputs);
  const int64_t batch = samples == 0 ? 0 : model.backend().fitting_batch(inputs, samples);
  if (batch == samples) return model.forward(std::move(inputs));

  c10::IValue output;
  std::vector<std::vector<at::Tensor>> pieces;
  std::vector<int64_t> axes;
  for (int64_t first = 0; first < samples; first += batch) {
    const int64_t count = std::min(batch, samples - first);
    const at::Tensor rows = at::arange(batch).remainder(count).add(first);
    output = model.forward(c10::fmap(inputs, [&](const at::Tensor& input) {
      return input.defined() ? input.index_select(0, rows.to(input.device())) : input;
    }));
    size_t index = 0;
    map_tensors(output, [&](const at::Tensor& whole) {
      const at::IntArrayRef sizes = whole.sizes();
      const int64_t axis = std::ranges::find(sizes, batch) - sizes.begin();
      if (first == 0) {
        pieces.emplace_back();
        axes.push_back(axis);
      }
      pieces.at(index++).push_back(axis < whole.dim() ? whole.narrow(axis, 0, count) : whole);
      return whole;
    });
  }
  size_t index = 0;
  return map_tensors(output, [&](const at::Tensor& last) {
    const size_t own = index++;
    return axes[own] < last.dim() ? at::cat(pieces[own], axes[own]) : last;
  });
}

}  // namespace torchsmash
