#include "torchsmash/model/backends/graph_layers.h"

#include <ATen/MemoryOverlap.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/model/fixed_numbers.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

/// Classifies a tensor that is only added. It is a position embedding, unless it is a bias. Large
/// values indicate an attention mask or coordinates, which quantization would spoil.
Usage usage_of_addend(const at::Tensor& tensor) {
  constexpr double kMinMaskValue = 32;
  if (std::ranges::count_if(tensor.sizes(), [](int64_t size) { return size > 1; }) < 2)
    return Usage::other("a bias");
  if (!is_packed(tensor) && dense(tensor).abs().max().item<double>() >= kMinMaskValue)
    return Usage::other("a mask or coordinates");
  return {.role = Role::kEmbedding, .fusable = false};
}

Usage usage_of(const Layer& layer, const GraphUses* uses) {
  const at::Tensor& tensor = layer.tensor();
  if (const std::string reason = never_compressed(tensor); !reason.empty())
    return Usage::other(reason);
  if (!is_packed(tensor) && at::has_internal_overlap(tensor) == at::MemOverlap::Yes)
    return Usage::other("an expanded view");
  if (uses == nullptr) {
    if (!layer.is_parameter) return Usage::other("a buffer");
    return {.role = tensor.dim() == 2 ? Role::kLinear : Role::kConvolution,
            .remark = "taken as [out, in], since no method reads it"};
  }
  if (!uses->writing_op.empty()) return Usage::other(uses->writing_op + " writes to it");
  if (uses->layer) {
    return {.role = *uses->layer,
            .output_axis = uses->output_axis,
            .fusable = uses->fusable,
            .remark =
                uses->has_both_axes ? "used along both axes; the second use reads it densely" : "",
            .head = uses->is_head || is_named_as_head(layer) ? Head::kSeen : Head::kNo,
            .groups = uses->groups,
            .reads_raw_input = uses->reads_raw_input,
            .is_stack = uses->is_stack};
  }
  if (uses->is_stack && may_be_stack(tensor.sizes()))
    return {.role = Role::kLinear, .fusable = false, .is_stack = true};
  if (!uses->other_op.empty())
    return Usage::other(fmt::format("read by {}, not as a layer", uses->other_op));
  return usage_of_addend(tensor);
}

}  // namespace

std::vector<Layer> layers_from_uses(std::vector<ModuleTensor> tensors, const ModuleUses& uses,
                                    const std::set<const c10::TensorImpl*>& pinned) {
  std::map<const c10::StorageImpl*, std::string> writers;
  for (const auto& [tensor, use] : uses.tensors) {
    if (!use.writing_op.empty() && tensor->has_storage())
      writers[tensor->storage().unsafeGetStorageImpl()] = use.writing_op;
  }
  std::vector<Layer> layers;
  for (ModuleTensor& entry : tensors) {
    Layer& layer = layers.emplace_back(Layer{std::move(entry)});
    std::optional<GraphUses> merged;
    bool is_pinned = false;
    for (const at::Tensor& holder : layer.holders) {
      is_pinned = is_pinned || pinned.contains(holder.unsafeGetTensorImpl());
      const auto found = uses.tensors.find(holder.unsafeGetTensorImpl());
      if (found == uses.tensors.end()) continue;
      if (!merged) merged.emplace();
      merged->merge(found->second);
    }
    if (layer.tensor().has_storage()) {
      const auto writer = writers.find(layer.tensor().storage().unsafeGetStorageImpl());
      if (writer != writers.end()) merged = GraphUses{.writing_op = writer->second};
    }
    layer.usage = usage_of(layer, merged ? &*merged : nullptr);
    if (is_pinned && layer.usage.role != Role::kOther) {
      layer.usage =
          Usage::other("held by a dict, a tuple, an object or a module that pickles itself");
    }
    if (layer.usage.role != Role::kOther && !layer.tensor().requires_grad() &&
        !is_packed(layer.tensor())) {
      const at::Tensor matrix = to_matrix(dense(layer.tensor()).detach(), layer.axes());
      if (!is_large_embedding(matrix.numel(), layer.usage) &&
          looks_fixed(matrix, /*is_trained=*/false))
        layer.usage = Usage::other(kFixedNumbers);
    }
    layer.usage.is_unread = std::ranges::none_of(layer.holders, [&](const at::Tensor& holder) {
      return uses.fetched.contains(holder.unsafeGetTensorImpl());
    });
    // Freezing erases the difference, so a buffer that serves as a weight is one.
    layer.is_parameter = layer.is_parameter || layer.usage.role != Role::kOther ||
                         layer.usage.remark == kFixedNumbers;
  }
  return layers;
}

}  // namespace torchsmash
