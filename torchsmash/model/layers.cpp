#include "torchsmash/model/layers.h"

#include <algorithm>

#include "torchsmash/model/backend.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

bool is_head_name(const std::string& name) { return ('.' + name).ends_with(".lm_head.weight"); }

}  // namespace

std::vector<int64_t> Layer::axes() const {
  return usage.role == Role::kEmbedding && tensor().dim() > 2
             ? embedding_axes(tensor().sizes())
             : matrix_axes(tensor().dim(), usage.output_axis);
}

std::string Layer::path() const {
  constexpr std::string_view kSuffix = ".weight";
  const auto head = std::ranges::find_if(names, is_head_name);
  const std::string& own = head != names.end()              ? *head
                           : usage.role == Role::kEmbedding ? names.back()
                                                            : name();
  return own.ends_with(kSuffix) ? own.substr(0, own.size() - kSuffix.size()) : own;
}

std::vector<ModuleTensor> tensors_of(const Model& model) { return model.backend().tensors(); }

std::string never_compressed(const at::Tensor& tensor) {
  if (!tensor.is_floating_point() || tensor.layout() != at::kStrided) return "not dense floats";
  if (tensor.dim() < 2) return "not a matrix";
  return tensor.numel() == 0 ? "empty" : "";
}

bool is_named_as_head(const ModuleTensor& entry) {
  return std::ranges::any_of(entry.names, is_head_name);
}

std::vector<Layer> find_layers(const Model& model, const DataModule& data) {
  return model.backend().layers(model, data);
}

}  // namespace torchsmash
