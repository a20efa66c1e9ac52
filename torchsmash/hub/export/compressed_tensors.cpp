// The `pack-quantized` format of the compressed-tensors package. It stores the same integer codes
// as torchsmash does, with each row packed into 32-bit words.
#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/export/saved_model.h"
#include "torchsmash/model/fused_projections.h"
#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/stored_rows.h"

namespace torchsmash::hub {
namespace {

using nlohmann::json;

/// Maps each tensor's name to a function that computes it.
using Parts = std::map<std::string, std::function<at::Tensor()>>;

at::Tensor to_words(const at::Tensor& codes, int bits) {
  const at::Tensor bytes = pack_rows(codes.contiguous(), bits);
  return at::constant_pad_nd(bytes, {0, (4 - bytes.size(1) % 4) % 4}).view(at::kInt);
}

/// Layers in one GEMM must share a quantization scheme or have none.
void check_fused_layers(const SavedModel& model, const std::map<std::string, json>& schemes) {
  for (const auto& [name, scheme] : schemes) {
    const auto other = schemes.find(first_fused_weight(name));
    if (other != schemes.end() && other->second != scheme)
      model.refuse(name,
                   fmt::format("vLLM fuses it with '{}', so the two need the same bits and groups",
                               other->first));
  }
}

json scheme_of(const SavedModel& model, const std::string& name, const CompressedWeight& weight) {
  if (model.is_transposed(name))
    model.refuse(name, "it quantizes no Conv1D layer, as GPT-2 has; use --to gguf or --to float");
  if (weight.codebook.defined() || weight.offsets.defined())
    model.refuse(name, "it has no codebooks or float offsets");
  if (weight.columns() % weight.group_size != 0)
    model.refuse(name, fmt::format("its groups must divide the {} inputs", weight.columns()));
  const int64_t size = weight.group_size;
  const bool is_by_row = size == weight.columns();
  if (!is_by_row && size != 32 && size != 64 && size != 128)
    model.refuse(name, "vLLM takes only groups of 32, 64 or 128, or whole rows");
  return {{"type", "int"},
          {"num_bits", weight.bits},
          {"symmetric", !weight.zero_points.defined()},
          {"strategy", is_by_row ? "channel" : "group"},
          {"group_size", is_by_row ? json() : json(weight.group_size)},
          {"dynamic", false}};
}

/// Returns the exported tensors that represent one tensor of the saved model.
Parts parts_of(const SavedModel& model, const std::string& name) {
  const ModelFile& file = model.file();
  if (!file.is_compressed(name) || !file.has_codes(name))
    return {{name, [&file, name] { return file.read_tensor(name); }}};
  const CompressedWeight weight = file.read_weight(name);
  Parts parts;
  if (model.is_embedding(name)) {
    parts[name] = [weight] {
      const at::Tensor values = weight.dequantize();
      return values.abs().max().item<float>() < 65504 ? values.to(at::kHalf) : values;
    };
    return parts;
  }
  parts[name + "_packed"] = [weight] { return to_words(Elements(weight).values, weight.bits); };
  parts[name + "_scale"] = [weight] { return weight.scales; };
  parts[name + "_shape"] = [weight] { return at::tensor(weight.shape); };
  if (weight.zero_points.defined()) {
    parts[name + "_zero_point"] = [weight] {  // These are packed down the columns.
      const at::Tensor zeros = unpack_rows(weight.zero_points, weight.bits, weight.scales.size(1));
      return to_words(zeros.t(), weight.bits).t().contiguous();
    };
  }
  return parts;
}

json quantization_config(SavedModel& model) {
  std::map<json, std::vector<std::string>> schemes;
  std::map<std::string, json> of_weights;
  std::vector<std::string> ignored;
  if (model.file().aliases().contains("lm_head.weight")) ignored.emplace_back("lm_head");
  for (const auto& [name, shape] : model.file().shapes()) {
    if (shape.size() != 2) continue;
    const std::string module = name.substr(0, name.rfind('.'));
    const std::optional<CompressedWeight> weight =
        model.file().is_compressed(name)
            ? std::optional(
                  model.plain_weight(name, {"symmetric", "zero_point", "offset", "codebook"}))
            : std::nullopt;
    of_weights[name] = nullptr;
    if (!weight || !has_codes(*weight)) {
      if (!model.is_embedding(name)) ignored.push_back(module);
    } else if (model.is_embedding(name)) {
      model.warn(
          name, "a table is written as 16-bit floats, since transformers cannot load a packed one");
    } else {
      schemes[of_weights[name] = scheme_of(model, name, *weight)].push_back(module);
    }
  }
  if (schemes.empty()) fail("{} has no quantized layer; use --to float", model.file().name());
  check_fused_layers(model, of_weights);
  json groups = json::object();
  for (const auto& [scheme, modules] : schemes) {
    const std::string key = fmt::format("group_{}", groups.size());
    // "Linear" does not match the class of vLLM's output layer.
    json targets = schemes.size() == 1 ? json::array({"Linear"}) : json::array();
    for (const std::string& module : modules) {
      if (schemes.size() > 1 || module == "lm_head") targets.push_back(module);
    }
    groups[key] = {{"format", "pack-quantized"}, {"targets", targets}, {"weights", scheme}};
  }
  return {{"quant_method", "compressed-tensors"},
          {"format", "pack-quantized"},
          {"quantization_status", "compressed"},
          {"config_groups", groups},
          {"ignore", ignored}};
}

}  // namespace

json write_compressed_tensors(SavedModel& model, const std::filesystem::path& path,
                              const ProgressCallback& progress) {
  json config = quantization_config(model);
  // The header comes first, and only one weight is held, so each part is made twice.
  Safetensors result{.metadata = {{"format", "pt"}, {"quantization", "compressed-tensors"}}};
  std::map<std::string, std::string> sources;
  for (const auto& [name, shape] : model.file().shapes()) {
    for (const auto& [part, make] : parts_of(model, name)) {
      const at::Tensor values = make();
      result.tensors[part] = placeholder(values.sizes(), values.scalar_type());
      sources[part] = name;
    }
  }
  Progress done{.stage = "Exporting", .total = std::ssize(sources)};
  result.write(path, [&](const std::string& part, const Emit& emit) {
    emit(parts_of(model, sources.at(part)).at(part)());
    ++done.done;
    if (progress) progress(done);
  });
  return config;
}

}  // namespace torchsmash::hub
