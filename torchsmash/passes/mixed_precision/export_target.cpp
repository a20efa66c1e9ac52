#include "torchsmash/passes/mixed_precision/export_target.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/config/choice_json.h"
#include "torchsmash/config/registry.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/fused_projections.h"
#include "torchsmash/passes/mixed_precision/request.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {

const ExportTarget* export_target_of(const nlohmann::json& options) {
  static const std::array<ExportTarget, 2> targets = {{
      {.name = "gguf",
       .lists = {{"bits", "4/5/8/16"}, {"group_size", "32"}, {"codebook", "none/iq4_nl"}}},
      {.name = "vllm",
       .lists = {{"bits", "4/8/16"}, {"group_size", "32/64/128/row"}, {"codebook", "none"}},
       .packs_embeddings = false,
       .packs_transposed_layers = false,
       .fuses_projections = true},
  }};
  const auto found =
      std::ranges::find(targets, options.at("for").get<std::string>(), &ExportTarget::name);
  return found == targets.end() ? nullptr : &*found;
}

void ExportTarget::check(const SmashConfig& config) const {
  for (const SmashConfig::Step& step : config.steps()) {
    const Algorithm& algorithm = find_algorithm(step.algorithm);
    if (algorithm.pass) continue;
    const nlohmann::json all = complete_options(algorithm, step.options);
    if (algorithm.stage != Stage::kQuantize || algorithm.quantization == nullptr)
      fail("a search for {} takes no algorithm but a quantizer, so leave out {}", name,
           algorithm.name);
    if (algorithm.quantization(all).format.grid != Grid::kSymmetric)
      fail(
          "a search for {} chooses among symmetric formats, so {} can name no format, codebook, "
          "zero point or offset",
          name, algorithm.name);
    if (step.options.contains("group_size"))
      fail("a search for {} chooses the groups, so {} takes no group_size", name, algorithm.name);
  }
  const nlohmann::json options = config.get(MixedPrecision::kName);
  const auto check_item = [&](const std::string& key, const std::string& item) {
    const std::vector<std::string> held = items_of(lists.value(key, "none"));
    if (std::ranges::count(held, item) == 0)
      fail("a search for {} takes {}={}, not {}", name, key, fmt::join(held, "/"), item);
  };
  for (const char* key : {"bits", "group_size", "codebook", "sparsity", "activation_bits"}) {
    for (const std::string& item : items_of(options[key])) check_item(key, item);
  }
  if (!config.plan()) return;
  for (const auto& [layer, choice] : config.plan()->layers) {
    const nlohmann::json keys = choice_json(choice);
    for (const auto& [key, value] : keys.items()) check_item(key, as_typed(value));
  }
}

void ExportTarget::check(const Model& model, const PendingModel& blank) const {
  if (model.backend().has_graph() || model.backend().transcriber() != nullptr ||
      !model.attachments().contains("config.json") ||
      !model.attachments().contains("tokenizer.json"))
    fail("only a language model from an id or a folder can be exported for {}", name);
  for (const Layer& layer : blank.layers) {
    if (is_packed(layer.tensor()))
      fail("'{}' is compressed already; a search for {} starts from the original", layer.name(),
           name);
    if (!packs_transposed_layers && layer.usage.role == Role::kLinear && layer.axes()[0] != 0)
      fail("{} quantizes no Conv1D layer, such as '{}'; GGUF does", name, layer.name());
  }
}

LayerChoice ExportTarget::nearest_for(const Layer& layer, LayerChoice choice) const {
  const LayerChoice floats = {.bits = 16};
  if (layer.usage.role == Role::kEmbedding && !packs_embeddings) return floats;
  const int64_t columns = layer.tensor().numel() / layer.tensor().size(layer.axes()[0]);
  if (choice.bits == 16 || columns % choice.group_size == 0) return choice;
  choice.group_size = Rtn::kWholeRow;
  return std::ranges::count(items_of(lists["group_size"]), "row") > 0 ? choice : floats;
}

std::string ExportTarget::leader_of(const std::string& layer) const {
  return fuses_projections ? first_fused_weight(layer) : layer;
}

}  // namespace torchsmash
