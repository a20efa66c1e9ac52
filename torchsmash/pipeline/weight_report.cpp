#include "torchsmash/pipeline/weight_report.h"

#include "torchsmash/base/counted_call.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/weights/format/stored_rows.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {
namespace {

using nlohmann::json;

constexpr const char* kRecordsAttachment = "plan.json";

Role parse_role(const std::string& name) {
  for (const Role role :
       {Role::kLinear, Role::kConvolution, Role::kEmbedding, Role::kAttention, Role::kRecurrent}) {
    if (to_string(role) == name) return role;
  }
  return Role::kOther;
}

std::string records_text(const SmashReport& report) {
  json records = json::object();
  for (const WeightReport& weight : report.weights) {
    records[weight.name] = {{"role", to_string(weight.role)},
                            {"algorithm", weight.algorithm},
                            {"skipped", weight.skipped},
                            {"remark", weight.remark},
                            {"fused", weight.kernel != kDenseKernel},
                            {"original_bytes", weight.original_bytes}};
    records[weight.name]["zeros"] = weight.zeros ? json(*weight.zeros) : json();
    if (!weight.safeguard.empty()) records[weight.name]["safeguard"] = weight.safeguard;
    if (weight.error) records[weight.name]["error"] = *weight.error;
  }
  return records.dump();
}

}  // namespace

Attachments attachments_of(const SmashConfig& config, const SmashReport& report) {
  Attachments attachments = {{kConfigAttachment, config.to_json().dump()},
                             {kRecordsAttachment, records_text(report)}};
  if (config.processor() != nullptr) attachments.merge(config.processor()->attachments());
  if (config.tokenizer() != nullptr) attachments.merge(config.tokenizer()->attachments());
  return attachments;
}

void restore_weight_records(const Attachments& attachments, SmashReport& report) {
  if (!attachments.contains(kRecordsAttachment)) return;
  const json records = parse_json(attachments.at(kRecordsAttachment), "the model's plan.json");
  for (WeightReport& weight : report.weights) {
    if (!records.contains(weight.name)) continue;
    try {
      const json& entry = records.at(weight.name);
      weight.role = parse_role(entry.at("role").get<std::string>());
      entry.at("algorithm").get_to(weight.algorithm);
      entry.at("skipped").get_to(weight.skipped);
      entry.at("remark").get_to(weight.remark);
      weight.safeguard = entry.value("safeguard", "");
      entry.at("original_bytes").get_to(weight.original_bytes);
      const json zeros = entry.value("zeros", json());
      weight.zeros = zeros.is_null() ? std::nullopt : std::optional(zeros.get<int64_t>());
      if (entry.contains("error")) weight.error = entry.at("error").get<double>();
      if (!entry.at("fused").get<bool>()) weight.kernel = kDenseKernel;
    } catch (const json::exception& error) {
      fail("the model's plan.json entry for {:?} is damaged: {}", weight.name, first_line(error));
    }
  }
}

void describe(const CompressedWeight& compressed, WeightReport& weight) {
  weight.format = compressed.format();
  weight.bytes = compressed.bytes();
  weight.resident_bytes = resident_bytes_of(compressed);
  if (weight.kernel != kDenseKernel) weight.kernel = kernel_for(compressed);
  // If an algorithm was applied, it has counted the zeros before quantization.
  if (!weight.zeros && weight.algorithm.empty() && is_sparse(compressed))
    weight.zeros = count_holes(compressed);
}

void describe(at::ScalarType type, WeightReport& weight) {
  const bool is_unnamed =
      c10::isQIntType(type) || (c10::isComplexType(type) && type != at::kComplexFloat);
  weight.format = normalized(is_unnamed ? c10::toString(type) : safetensors_name(type));
  weight.bytes = weight.elements() * static_cast<int64_t>(c10::elementSize(type));
  weight.resident_bytes = weight.bytes;
  weight.kernel.clear();
}

void describe_sparse_tensor(const CompressedWeight& stored, WeightReport& weight) {
  describe(stored.values.scalar_type(), weight);
  weight.format = stored.format();
  weight.bytes = stored.bytes();
  weight.zeros = count_holes(stored);
}

}  // namespace torchsmash
