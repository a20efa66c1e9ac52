#include "torchsmash/smash/plan.h"

#include "torchsmash/fail.h"
#include "torchsmash/io/model_file.h"
#include "torchsmash/io/text.h"

namespace torchsmash {
namespace {

using nlohmann::json;

Role parse_role(const std::string& name) {
  for (const Role role :
       {Role::kLinear, Role::kConvolution, Role::kEmbedding, Role::kAttention, Role::kRecurrent}) {
    if (to_string(role) == name) return role;
  }
  return Role::kOther;
}

}  // namespace

std::string plan_text(const SmashReport& report) {
  json plan = json::object();
  for (const WeightReport& weight : report.weights) {
    plan[weight.name] = {{"role", to_string(weight.role)},
                         {"algorithm", weight.algorithm},
                         {"skipped", weight.skipped},
                         {"remark", weight.remark},
                         {"fused", weight.kernel != kDenseKernel},
                         {"original_bytes", weight.original_bytes}};
  }
  return plan.dump();
}

void apply_plan(const Attachments& attachments, SmashReport& report) {
  if (!attachments.contains(kPlanAttachment)) return;
  const json plan = parse_json(attachments.at(kPlanAttachment), "the model's plan");
  for (WeightReport& weight : report.weights) {
    if (!plan.contains(weight.name)) continue;
    try {
      const json& entry = plan.at(weight.name);
      weight.role = parse_role(entry.at("role").get<std::string>());
      entry.at("algorithm").get_to(weight.algorithm);
      entry.at("skipped").get_to(weight.skipped);
      entry.at("remark").get_to(weight.remark);
      entry.at("original_bytes").get_to(weight.original_bytes);
      if (!entry.at("fused").get<bool>()) weight.kernel = kDenseKernel;
    } catch (const json::exception& error) {
      fail("the model's plan for {:?} is damaged: {}", weight.name, first_line(error));
    }
  }
}

void describe(const CompressedWeight& compressed, const PackedWeight& packed,
              WeightReport& weight) {
  weight.format = compressed.format();
  weight.bytes = compressed.bytes();
  weight.resident_bytes = packed.resident_bytes();
  if (weight.kernel != kDenseKernel) weight.kernel = packed.kernel();
}

void describe(at::ScalarType type, WeightReport& weight) {
  weight.format = normalized(safetensors_name(type));
  weight.bytes = weight.elements() * static_cast<int64_t>(c10::elementSize(type));
  weight.resident_bytes = weight.bytes;
  weight.kernel.clear();
}

SmashReport inspect(const std::filesystem::path& path) {
  const ModelFile file((SafetensorsReader(path)));
  SmashReport report;
  for (const auto& [name, shape] : file.shapes()) {
    WeightReport weight{.name = name, .shape = shape};
    for (const auto& [alias, target] : file.aliases()) {
      if (target == name) weight.tied.push_back(alias);
    }
    if (file.is_compressed(name)) {
      const CompressedWeight compressed = file.read_weight(name);
      describe(compressed, PackedWeight(compressed), weight);
    } else {
      describe(file.tensor_type(name), weight);
    }
    weight.original_bytes = weight.bytes;
    report.weights.push_back(std::move(weight));
  }
  apply_plan(file.attachments(), report);
  return report;
}

}  // namespace torchsmash
