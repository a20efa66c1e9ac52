#include "torchsmash/hub/models/architecture.h"

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/runtime/serialization.h"

namespace torchsmash::hub {
namespace {

const std::vector<Architecture>& architectures() {
  static const std::vector table = {
      gpt2_architecture(),         llama_architecture("llama"), llama_architecture("mistral"),
      llama_architecture("qwen2"), llama_architecture("qwen3"), llama_architecture("gemma3_text")};
  return table;
}

}  // namespace

bool is_implemented(const nlohmann::json& config) {
  const auto is_named = [&](const Architecture& one) {
    return config.at("model_type") == one.model_type;
  };
  // A config that names no other library's model is ours to refuse.
  if (!config.contains("model_type")) return !config.contains("pretrained_cfg");
  return config.at("model_type") == "whisper" || std::ranges::any_of(architectures(), is_named);
}

const Architecture& architecture_of(const Settings& config) {
  const std::vector<Architecture>& table = architectures();
  if (!config.has("model_type")) fail("config.json: model_type is missing");
  std::vector<std::string> types(table.size());
  std::ranges::transform(table, types.begin(), &Architecture::model_type);
  return *std::ranges::find(table, config.choice("model_type", types), &Architecture::model_type);
}

std::shared_ptr<CausalLm> build_network(const Settings& config) {
  const Architecture& architecture = architecture_of(config);
  config.require("quantization_config", nullptr);
  constexpr int64_t kMaxLayers = 4096;
  if (config.size(architecture.layers_key) > kMaxLayers) {
    fail("config.json: more than {} layers are not supported", kMaxLayers);
  }
  std::shared_ptr<CausalLm> network;
  without_initialization([&] { network = architecture.build(config); });
  return network;
}

void without_initialization(c10::function_ref<void()> build) {
  const SkipInitialization skip;
  try {
    build();
  } catch (const c10::Error& error) {
    fail("config.json describes a model that cannot be allocated: {}", first_line(error));
  }
}

}  // namespace torchsmash::hub
