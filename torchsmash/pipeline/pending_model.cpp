#include "torchsmash/pipeline/pending_model.h"

#include <set>

#include "torchsmash/device/cuda_backend.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/pipeline/pipeline.h"
#include "torchsmash/pipeline/weight_report.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {

PendingModel::PendingModel(const Model& model, std::vector<Layer> found)
    : Replacements(std::move(found)) {
  std::set<std::string_view> own_names;
  for (const Layer& layer : layers) own_names.insert(layer.name());
  for (const Layer& layer : layers) {
    const at::Tensor& tensor = layer.tensor();
    // Two programs of an archive may use one name for different tensors.
    std::vector<std::string> tied = layer.names;
    std::erase_if(tied, [&](const std::string& name) { return own_names.contains(name); });
    report.weights.push_back({.name = layer.name(),
                              .tied = std::move(tied),
                              .shape = tensor.sizes().vec(),
                              .original_bytes = tensor.numel() * tensor.element_size()});
  }
  restore_weight_records(model.attachments(), report);
  for (size_t i = 0; i < layers.size(); ++i) {
    WeightReport& weight = report.weights[i];
    const at::Tensor& tensor = layers[i].tensor();
    weight.role = layers[i].usage.role;
    if (is_packed(tensor)) {
      if (!layers[i].usage.fusable) weight.kernel = kDenseKernel;
      describe(source_of(tensor)->packed->unpack(), weight);
      describe_device(*source_of(tensor)->packed, tensor.scalar_type(), weight);
      if (weight.algorithm.empty()) weight.skipped = "packed already";
      continue;
    }
    weight.error.reset();
    describe_tensor(model, tensor, weight);
    weight.original_bytes = weight.resident_bytes;
    weight.algorithm.clear();
    weight.remark.clear();
    weight.safeguard.clear();
    weight.skipped = is_open(i) ? "not in target_modules" : layers[i].usage.remark;
  }
}

bool PendingModel::is_open(size_t index) const {
  const at::Tensor& tensor = layers[index].tensor();
  return layers[index].usage.role != Role::kOther &&
         (!is_packed(tensor) || source_of(tensor)->packed->is_only_pruned());
}

void describe_tensor(const Model& model, const at::Tensor& tensor, WeightReport& weight) {
  weight.zeros.reset();
  describe(tensor.scalar_type(), weight);
  if (const auto sparse =
          model.backend().saves_sparse_tensors() ? sparse_form(dense(tensor)) : std::nullopt)
    describe_sparse_tensor(*sparse, weight);
}

void describe_device(const PackedWeight& packed, at::ScalarType type, WeightReport& weight) {
  if (packed.cuda() == nullptr) return;
  weight.resident_bytes = packed.resident_bytes();
  if (weight.kernel != kDenseKernel)
    weight.kernel = packed.shape().size() > 2 ? "cuda/dequantize" : packed.cuda()->kernel(type);
}

void check_layer(const Layer& layer, bool is_compressed) {
  const at::Tensor& tensor = layer.tensor();
  if (!layer.is_parameter || !tensor.is_floating_point() || is_packed(tensor)) return;
  if (layer.usage.is_unread && !is_compressed) return;  // It may never have been initialized.
  if (is_compressed) check_device(tensor.device());
  if (tensor.layout() == at::kStrided) check_values(layer.name(), dense(tensor), is_compressed);
}

}  // namespace torchsmash
