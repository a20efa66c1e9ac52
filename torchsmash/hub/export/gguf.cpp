// Writes a language model as GGUF, with llama.cpp's tensor names and hyperparameters.
#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/export/ggml_blocks.h"
#include "torchsmash/hub/export/saved_model.h"
#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/weights/format/stored_rows.h"

namespace torchsmash::hub {
namespace {

GgufFile::Tensor tensor_of(SavedModel& model, const std::string& name) {
  const ModelFile& file = model.file();
  GgufFile::Tensor tensor{.name = model.gguf_name(name),
                          .shape = file.shapes().at(name),
                          .type = ggml_type_of(at::kFloat)};
  const bool is_transposed = model.is_transposed(name);
  if (is_transposed) std::ranges::reverse(tensor.shape);
  if (file.is_compressed(name)) {
    const CompressedWeight weight =
        model.plain_weight(name, {"symmetric", "zero_point", "offset", "codebook"});
    if (has_codes(weight)) {
      const auto type = ggml_type_of(weight);
      if (const auto* why = std::get_if<std::string>(&type)) model.refuse(name, *why);
      tensor.type = std::get<GgmlType>(type);
      if (!is_sparse(weight) && !weight.codebook.defined() && tensor.bytes() > weight.bytes())
        model.warn(name, fmt::format("the same codes take more bits as {}", tensor.type.name));
      tensor.read = [&file, name, type = tensor.type] {
        return to_ggml_blocks(file.read_weight(name), type);
      };
      return tensor;
    }
  }
  // llama.cpp takes vectors in float32 alone.
  const at::ScalarType stored = file.tensor_type(name);
  const at::ScalarType type =
      tensor.shape.size() == 2 && c10::elementSize(stored) == 2 ? stored : at::kFloat;
  tensor.type = ggml_type_of(type);
  tensor.read = [&file, name, type, is_transposed] {
    const at::Tensor values = file.read_tensor(name).to(type);
    return is_transposed ? values.t() : values;
  };
  return tensor;
}

void interleave_halves(GgufFile::Tensor& tensor, int64_t head_size) {
  tensor.read = [read = tensor.read, head_size] {
    return read().unflatten(0, {-1, 2, head_size / 2}).transpose(1, 2);
  };
}

}  // namespace

void write_gguf(SavedModel& model, const std::filesystem::path& path,
                const ProgressCallback& progress) {
  const std::string& architecture = model.architecture().model_type;
  const GgufSettings settings = model.architecture().gguf_settings(Settings(model.config()));
  GgufFile file;
  file.add("general.architecture", architecture);
  file.add("general.quantized_by", std::string("torchsmash"));
  file.add("general.name", model.path().stem().string());
  for (const auto& [key, value] : settings.values) {
    const std::string name = fmt::format("{}.{}", architecture, key);
    const auto* size = std::get_if<int64_t>(&value);
    size != nullptr ? file.add_size(name, *size)
                    : file.add(name, static_cast<float>(std::get<double>(value)));
  }
  if (const at::Tensor& factors = settings.rope_factors; factors.defined())
    file.tensors.push_back(
        {"rope_freqs.weight", {factors.numel()}, ggml_type_of(at::kFloat), [factors] {
           return factors;
         }});

  std::map<uint32_t, int64_t> elements;
  for (const auto& [name, shape] : model.file().shapes()) {
    GgufFile::Tensor& tensor = file.tensors.emplace_back(tensor_of(model, name));
    const bool is_rotated =
        name.find(".q_proj.") != std::string::npos || name.find(".k_proj.") != std::string::npos;
    if (is_rotated && settings.interleaved_head_size > 0)
      interleave_halves(tensor, settings.interleaved_head_size);
    if (tensor.name.starts_with("blk."))
      elements[tensor.type.file_type] += c10::multiply_integers(shape);
  }
  if (elements.empty()) fail("{} holds none of the model's layers", model.file().name());
  file.add("general.file_type", std::ranges::max_element(elements, {}, [](const auto& item) {
                                  return item.second;
                                })->first);
  file.add_size("general.quantization_version", 2);
  add_tokenizer(model, file);
  file.write(path, progress);
}

}  // namespace torchsmash::hub
