#include "torchsmash/hub/models/architecture.h"

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/runtime/serialization.h"

namespace torchsmash::hub {
namespace {

const std::vector<Architecture>& architectures() {
  static const std::vector table = {gpt2_architecture(), llama_architecture("llama"),
                                    llama_architecture("qwen2")};
  return table;
}

}  // namespace

bool is_implemented(const nlohmann::json& config) {
  const auto is_named = [&](const Architecture& one) {
    return config.at("model_type") == one.model_type;
  };
  // A config that names no other library's model is ours to refuse.
  if (!config.contains("model_type")) return !config.contains("pretrained_cfg");
  return std::ranges::any_of(architectures(), is_named);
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
  const SkipInitialization skip;
  try {
    return architecture.build(config);
  } catch (const c10::Error& error) {
    fail("config.json describes a model that cannot be allocated: {}", first_line(error));
  }
}

}  // namespace torchsmash::hub
