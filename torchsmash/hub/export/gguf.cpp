// A language model under the names and settings of llama.cpp.
#include <ATen/ATen.h>

#include <regex>

#include "torchsmash/fail.h"
#include "torchsmash/hub/architecture.h"
#include "torchsmash/hub/export/ggml_blocks.h"
#include "torchsmash/hub/export/gguf_tokenizer.h"
#include "torchsmash/weights/stored_rows.h"

namespace torchsmash::hub {
namespace {

std::string gguf_name(const std::string& name) {
  static const std::map<std::string, std::string> modules = {
      {"embed_tokens", "token_embd"},
      {"wte", "token_embd"},
      {"wpe", "position_embd"},
      {"norm", "output_norm"},
      {"ln_f", "output_norm"},
      {"lm_head", "output"},
      {"input_layernorm", "attn_norm"},
      {"ln_1", "attn_norm"},
      {"post_attention_layernorm", "ffn_norm"},
      {"ln_2", "ffn_norm"},
      {"self_attn.q_proj", "attn_q"},
      {"self_attn.k_proj", "attn_k"},
      {"self_attn.v_proj", "attn_v"},
      {"attn.c_attn", "attn_qkv"},
      {"self_attn.o_proj", "attn_output"},
      {"attn.c_proj", "attn_output"},
      {"mlp.gate_proj", "ffn_gate"},
      {"mlp.up_proj", "ffn_up"},
      {"mlp.c_fc", "ffn_up"},
      {"mlp.down_proj", "ffn_down"},
      {"mlp.c_proj", "ffn_down"}};
  static const std::regex form(
      R"((?:model\.|transformer\.)?(?:(?:layers|h)\.(\d{1,4})\.)?(.{1,40})(\.weight|\.bias))");
  std::smatch parts;
  if (!std::regex_match(name, parts, form) || !modules.contains(parts[2]))
    fail("GGUF has no name for '{}'", name);
  return (parts[1].matched ? "blk." + parts[1].str() + '.' : "") + modules.at(parts[2]) +
         parts[3].str();
}

int64_t head_size_of(const Settings& config) {
  return config.size("head_dim", config.size("hidden_size") / config.size("num_attention_heads"));
}

void describe_gpt2(const Settings& config, GgufFile& file) {
  file.add_size("gpt2.context_length", config.size("n_positions", 1024));
  file.add_size("gpt2.embedding_length", config.size("n_embd"));
  file.add_size("gpt2.feed_forward_length", config.size("n_inner", 4 * config.size("n_embd")));
  file.add_size("gpt2.block_count", config.size("n_layer"));
  file.add_size("gpt2.attention.head_count", config.size("n_head"));
  file.add("gpt2.attention.layer_norm_epsilon",
           static_cast<float>(config.number("layer_norm_epsilon", 1e-5)));
}

void describe_llama(const Settings& config, const std::string& prefix, GgufFile& file) {
  const int64_t heads = config.size("num_attention_heads");
  const int64_t head_size = head_size_of(config);
  if (prefix != "llama." && heads * head_size != config.size("hidden_size"))
    fail("llama.cpp runs no {} model whose heads do not add up to its hidden_size",
         config.text("model_type"));
  file.add_size(prefix + "context_length", config.size("max_position_embeddings", 2048));
  file.add_size(prefix + "embedding_length", config.size("hidden_size"));
  file.add_size(prefix + "feed_forward_length", config.size("intermediate_size"));
  file.add_size(prefix + "block_count", config.size("num_hidden_layers"));
  file.add_size(prefix + "attention.head_count", heads);
  file.add_size(prefix + "attention.head_count_kv", config.size("num_key_value_heads", heads));
  for (const char* key : {"attention.key_length", "attention.value_length", "rope.dimension_count"})
    file.add_size(prefix + key, head_size);
  file.add(prefix + "attention.layer_norm_rms_epsilon",
           static_cast<float>(config.number("rms_norm_eps", 1e-6)));
  const Rotary rotary = rotary_of(config, head_size);
  file.add(prefix + "rope.freq_base", static_cast<float>(rotary.base));
  if (rotary.frequencies.equal(rotary.plain)) return;
  if (prefix != "llama.")
    fail("llama.cpp scales the rotary embedding of no {} model in this way",
         config.text("model_type"));
  file.tensors.push_back({"rope_freqs.weight", {head_size / 2}, ggml_type_of(at::kFloat), [rotary] {
                            return rotary.plain / rotary.frequencies;
                          }});
}

GgufFile::Tensor tensor_of(SavedModel& model, const std::string& name) {
  const ModelFile& file = model.file();
  GgufFile::Tensor tensor{
      .name = gguf_name(name), .shape = file.shapes().at(name), .type = ggml_type_of(at::kFloat)};
  const bool is_transposed = model.is_transposed(name);
  if (is_transposed) std::ranges::reverse(tensor.shape);
  if (file.is_compressed(name)) {
    const CompressedWeight weight = model.plain_weight(name);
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

/// For a Llama, llama.cpp rotates neighbours, where transformers pairs the halves of a head.
void interleave_halves(GgufFile::Tensor& tensor, int64_t head_size) {
  tensor.read = [read = tensor.read, head_size] {
    return read().unflatten(0, {-1, 2, head_size / 2}).transpose(1, 2);
  };
}

}  // namespace

void write_gguf(SavedModel& model, const std::filesystem::path& path,
                const ProgressCallback& progress) {
  const Settings config(model.config());
  const std::string architecture = config.text("model_type");
  GgufFile file;
  file.add("general.architecture", architecture);
  file.add("general.quantized_by", std::string("torchsmash"));
  file.add("general.name", model.path().stem().string());
  model.is_gpt2() ? describe_gpt2(config, file) : describe_llama(config, architecture + '.', file);
  std::map<uint32_t, int64_t> elements;
  for (const auto& [name, shape] : model.file().shapes()) {
    GgufFile::Tensor& tensor = file.tensors.emplace_back(tensor_of(model, name));
    const bool is_rotated =
        name.find(".q_proj.") != std::string::npos || name.find(".k_proj.") != std::string::npos;
    if (is_rotated && architecture == "llama") interleave_halves(tensor, head_size_of(config));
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
