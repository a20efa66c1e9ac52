#include "torchsmash/config/pruna_names.h"

#include <algorithm>
#include <array>
#include <vector>

#include "torchsmash/base/fail.h"

namespace torchsmash {
namespace {

struct Equivalent {
  std::vector<std::string> names;
  std::string_view ours;  ///< Empty if there is none.
};

/// The algorithm that `key` names, or is an option of, and what does the same here.
std::pair<std::string_view, std::string_view> look_up(std::string_view key) {
  static const std::vector<Equivalent> table = {
      {{"deepcache", "fastercache", "fora", "pab"}, "step_cache"},
      {{"stable_fast", "x_fast", "torch_compile"}, "compile"},
      {{"ifw", "whisper_s2t"}, "batcher"},
      {{"c_whisper", "c_translate", "c_generate"}, "compile with rtn:bits=8"},
      {{"quanto", "torchao", "torch_dynamic", "llm_int8", "diffusers_int8"},
       "rtn:bits=8, or rtn:bits=4"},
      {{"torch_static"}, "static_activations"},
      {{"hqq_diffusers"}, "hqq"},
      {{"torch_structured"}, "structured"},
      {{"torch_unstructured"}, "magnitude, or random"},
      {{"llama_cpp"}, "gptq, and then `torchsmash export --to gguf`"},
      {{"hyper", "text_to_text", "text_to_image"}, "distill"},
      {{"token_merging", "kvpress", "padding_pruning", "reduce_noe", "flash_attn3", "sage_attn",
        "ring_attn", "moe_kernel_tuner", "qkv_diffusers", "img2img_denoise", "realesrgan_upscale",
        "zipar"},
       ""}};
  for (const auto& [names, ours] : table) {
    for (const std::string& theirs : names) {
      if (key == theirs || key.starts_with(theirs + '_') || key.starts_with(theirs + '.'))
        return {theirs, ours};
    }
  }
  return {};
}

}  // namespace

std::string_view pruna_algorithm_of(std::string_view key) { return look_up(key).first; }

void refuse_pruna_name(std::string_view name) {
  const auto [theirs, ours] = look_up(name);
  if (theirs.empty()) return;
  if (ours.empty()) fail("{:?} is Pruna's, and has no equivalent here", name);
  fail("{:?} is Pruna's name; use {}", name, ours);
}

std::string our_option_name(const std::string& name) {
  return name == "weight_bits" ? "bits" : name;
}

bool is_pruna_setting(std::string_view key) {
  constexpr std::array kSettings = {"batch_size",
                                    "max_batch_size",
                                    "device",
                                    "device_map",
                                    "cache_dir",
                                    "save_fns",
                                    "save_artifacts_fns",
                                    "load_fn",
                                    "load_fns",
                                    "load_artifacts_fns",
                                    "reapply_after_load",
                                    "api_key"};
  constexpr std::array kBackends = {"hqq_backend", "hqq_compute_dtype", "hqq_use_torchao_kernels",
                                    "hqq_force_hf_implementation", "gptq_use_exllama"};
  return std::ranges::count(kSettings, key) + std::ranges::count(kBackends, key) > 0;
}

bool is_pruna_group(std::string_view key) {
  constexpr std::array kGroups = {"quantizer",  "pruner", "compiler",  "cacher",   "batcher",
                                  "factorizer", "kernel", "distiller", "recoverer"};
  return std::ranges::count(kGroups, key) > 0;
}

}  // namespace torchsmash
