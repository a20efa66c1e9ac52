// Writes a language model as GGUF, with llama.cpp's tensor names and hyperparameters.
#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/export/saved_model.h"
#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/codes.h"
#include "torchsmash/weights/format/stored_rows.h"

namespace torchsmash::hub {
namespace {

constexpr int64_t kBlock = 32;
constexpr GgmlType kQ4 = {"Q4_0", 2, 2, kBlock, 18};
constexpr GgmlType kQ4Offset = {"Q4_1", 3, 3, kBlock, 20};
constexpr GgmlType kQ5 = {"Q5_0", 6, 8, kBlock, 22};
constexpr GgmlType kQ5Offset = {"Q5_1", 7, 9, kBlock, 24};
constexpr GgmlType kQ8 = {"Q8_0", 8, 7, kBlock, 34};
constexpr GgmlType kIq4 = {"IQ4_NL", 20, 25, kBlock, 18};

/// Expands a per-group tensor [rows, groups] to [rows, blocks, 1].
at::Tensor by_block(const CompressedWeight& weight, const at::Tensor& part) {
  const at::Tensor groups =
      (at::arange(weight.columns() / kBlock) * kBlock).div(weight.group_size, "floor");
  return part.index_select(1, groups).unsqueeze(2);
}

/// Returns the ggml type for f32, f16 or bf16.
GgmlType ggml_type_of(at::ScalarType type) {
  if (type == at::kHalf) return {"F16", 1, 1, 1, 2};
  return type == at::kBFloat16 ? GgmlType{"BF16", 30, 32, 1, 2} : GgmlType{"F32", 0, 0, 1, 4};
}

/// Returns the smallest type that holds the weight's codes, and refuses a weight that has none.
GgmlType block_type_of(const SavedModel& model, const std::string& name,
                       const CompressedWeight& weight) {
  if (weight.columns() % kBlock != 0)
    model.refuse(name, fmt::format("its blocks of 32 do not divide {} inputs; exclude the layer",
                                   weight.columns()));
  if (weight.group_size % kBlock != 0) model.refuse(name, "its groups are multiples of 32");
  if (weight.scales.scalar_type() != at::kHalf) model.refuse(name, "its scales are f16");
  if (weight.codebook.defined()) {
    if (weight.codebook.equal(at::tensor(at::ArrayRef<float>(kIq4NlLevels)))) return kIq4;
    model.refuse(name, "its only codebook is iq4_nl");
  }
  if (weight.offsets.defined()) {
    if (weight.bits > 5) model.refuse(name, "its offsets go with at most 5 bits or head_bits");
    return weight.bits == 5 ? kQ5Offset : kQ4Offset;
  }
  // Subtracting the zero point from a code takes one more bit.
  const int bits = weight.bits + (weight.zero_points.defined() ? 1 : 0);
  if (bits > 8) model.refuse(name, "its zero points go with at most 7 bits or head_bits");
  return bits <= 4 ? kQ4 : bits == 5 ? kQ5 : kQ8;
}

/// Repacks a weight, without loss, into ggml's blocks of 32 elements: uint8 [rows, bytes per row].
at::Tensor to_ggml_blocks(const CompressedWeight& weight, const GgmlType& type) {
  const bool has_five_bits = type.id == kQ5.id || type.id == kQ5Offset.id;
  at::Tensor codes = Elements(weight).values.view({weight.rows(), -1, kBlock});
  std::vector<at::Tensor> fields = {by_block(weight, weight.scales).view(at::kByte)};
  if (weight.offsets.defined()) {
    fields.push_back(by_block(weight, weight.offsets).view(at::kByte));
  } else if (!weight.codebook.defined()) {
    // Bytes wrap around, which for Q8_0 gives the two's complement that it wants.
    codes = weight.zero_points.defined()
                ? codes - by_block(weight, unpack_rows(weight.zero_points, weight.bits,
                                                       weight.scales.size(1)))
                : codes - (1 << (weight.bits - 1));
    if (type.id != kQ8.id) codes += has_five_bits ? 16 : 8;
  }
  if (has_five_bits)
    fields.push_back(to_bitmask(codes.ge(16).flatten(0, 1)).view({weight.rows(), -1, 4}));
  if (type.id != kQ8.id)  // A byte holds the elements j and j + 16.
    codes = codes.slice(2, 0, kBlock / 2).bitwise_and(15) +
            codes.slice(2, kBlock / 2).bitwise_and(15) * 16;
  fields.push_back(codes);
  return at::cat(fields, 2).flatten(1);
}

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
      tensor.type = block_type_of(model, name, weight);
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
  const GgufSettings settings = model.architecture().gguf_settings(Settings(model.config()));
  if (!settings.warning.empty()) model.warn(model.architecture().model_type, settings.warning);
  GgufFile file;
  file.add("general.architecture", settings.architecture);
  file.add("general.quantized_by", std::string("torchsmash"));
  file.add("general.name", model.path().stem().string());
  for (const auto& [key, value] : settings.values) {
    const std::string name = fmt::format("{}.{}", settings.architecture, key);
    if (const auto* size = std::get_if<int64_t>(&value)) file.add_size(name, *size);
    if (const auto* number = std::get_if<double>(&value))
      file.add(name, static_cast<float>(*number));
    if (const auto* text = std::get_if<std::string>(&value)) file.add(name, *text);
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
    if (settings.norm_offset != 0 && name.ends_with(model.architecture().rms_norm_tensor))
      tensor.read = [read = tensor.read, offset = settings.norm_offset] { return read() + offset; };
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
