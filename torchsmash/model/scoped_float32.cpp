#include "torchsmash/model/scoped_float32.h"

#include "torchsmash/model/backend.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/layers.h"

namespace torchsmash {

namespace {

bool has_floats(const at::Tensor& x) { return x.defined() && x.is_floating_point(); }

}  // namespace

ScopedFloat32::ScopedFloat32(const Model& model, const std::vector<at::Tensor>& inputs, When when) {
  if (!model.backend().follows_weight_types()) return;
  if (model.backend().transcriber() == nullptr && std::ranges::any_of(inputs, has_floats)) return;
  // A model that writes to a weight, or reads its memory, needs it to have some.
  if (!try_to_upcast(model, inputs, when) && when == When::kOnUse)
    try_to_upcast(model, inputs, When::kAtOnce);
}

ScopedFloat32::ScopedFloat32(const Model& model, std::optional<When> method) : ScopedFloat32() {
  if (method) upcast(model, *method);
}

void ScopedFloat32::upcast(const Model& model, When when) {
  const at::NoGradGuard no_grad;
  for (const ModuleTensor& entry : tensors_of(model)) {
    for (const at::Tensor& holder : entry.holders) {
      if (!has_floats(holder) || holder.element_size() != 2 || !holder.is_cpu()) continue;
      method_ = when;
      if (when == When::kOnUse && entry.is_parameter && never_compressed(holder).empty() &&
          payload_of(holder) == nullptr) {
        trials_.emplace_back(holder, at::kFloat);
        continue;
      }
      const c10::InferenceMode as_created(holder.is_inference());
      const at::Tensor before = holder.detach();
      holder.set_data(before.to(at::kFloat));
      originals_.emplace_back(holder, before);
    }
  }
}

bool ScopedFloat32::try_to_upcast(const Model& model, const std::vector<at::Tensor>& inputs,
                                  When when) {
  try {
    upcast(model, when);
    if (method_) trial_output_ = InferenceScope(model).run(inputs);
    return true;
  } catch (const std::exception&) {
    // The model hard-codes its 16-bit type. If it fails in that type too, the caller sees the
    // error.
    restore();
    return false;
  }
}

void ScopedFloat32::restore() {
  method_.reset();
  trials_.clear();
  for (const auto& [holder, before] : std::exchange(originals_, {})) {
    const c10::InferenceMode as_created(holder.is_inference());
    holder.set_data(before);
  }
}

}  // namespace torchsmash
