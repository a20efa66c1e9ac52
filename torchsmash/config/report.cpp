#include "torchsmash/config/report.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <cmath>
#include <set>
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash {
namespace {

template <typename Field>
int64_t sum(const SmashReport& report, Field field) {
  int64_t total = 0;
  for (const WeightReport& weight : report.weights) total += std::invoke(field, weight);
  return total;
}

double ratio(int64_t a, int64_t b) {
  return b == 0 ? 0 : static_cast<double>(a) / static_cast<double>(b);
}

/// JSON writes null for an SQNR that is infinite or NaN; `within_bound` tells the two apart.
nlohmann::json quality_json(const QualityCheck& quality) {
  nlohmann::json outputs = nlohmann::json::array();
  for (const OutputLoss& loss : quality.outputs) {
    outputs.push_back(
        {{"output", loss.output},
         {"sqnr", loss.sqnr},
         {"kl_divergence", loss.kl_divergence ? nlohmann::json(*loss.kl_divergence) : nullptr}});
  }
  return {{"outputs", outputs},
          {"samples", quality.samples},
          {"held_out", quality.is_held_out},
          {"within_bound", quality.is_within_bound()}};
}

nlohmann::json search_json(const SearchReport& search) {
  const auto point = [](const SearchReport::Point& at) {
    return nlohmann::json{{"file_bytes", at.file_bytes}, {"predicted_loss", at.loss}};
  };
  nlohmann::json result = {
      {"distance", search.distance},
      {"sensitivity", search.sensitivity},
      {"chosen", point(search.chosen)},
      {"utilization", search.utilization.to_json()},
      {"quality", search.quality},
      {"milliseconds", search.milliseconds ? nlohmann::json(*search.milliseconds) : nullptr}};
  for (const SearchReport::Point& at : search.curve) result["curve"].push_back(point(at));
  return result;
}

}  // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SlimmingReport, macs_before, macs_after)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RecoveryReport, distance, before, after, steps, best_step)

double OutputLoss::share_of_bound() const {
  if (std::isnan(sqnr)) return INFINITY;
  return kl_divergence ? *kl_divergence / kMaxKlDivergence : std::pow(10, (kMinSqnr - sqnr) / 10);
}

double QualityCheck::share_of_bound() const {
  double worst = 0;
  for (const OutputLoss& output : outputs) worst = std::max(worst, output.share_of_bound());
  return worst;
}

int64_t WeightReport::elements() const { return c10::multiply_integers(shape); }

double WeightReport::bits() const { return 8 * ratio(bytes, elements()); }

double WeightReport::sparsity() const { return ratio(zeros.value_or(0), elements()); }

const WeightReport& SmashReport::operator[](const std::string& name) const {
  std::vector<std::string> names;
  for (const WeightReport& weight : weights) {
    if (weight.name == name || std::ranges::count(weight.tied, name) > 0) return weight;
    names.push_back(weight.name);
  }
  if (names.empty()) fail("the report has no weights");
  fail("the report has no weight {:?}; did you mean {:?}?", name, nearest(name, names));
}

int64_t SmashReport::original_bytes() const { return sum(*this, &WeightReport::original_bytes); }
int64_t SmashReport::bytes() const { return sum(*this, &WeightReport::bytes); }
int64_t SmashReport::resident_bytes() const { return sum(*this, &WeightReport::resident_bytes); }
int64_t SmashReport::dense_fallbacks() const { return sum(*this, &WeightReport::dense_fallbacks); }
double SmashReport::bits() const { return 8 * ratio(bytes(), sum(*this, &WeightReport::elements)); }

double SmashReport::sparsity() const {
  return ratio(
      sum(*this, [](const WeightReport& weight) { return weight.zeros.value_or(0); }),
      sum(*this, [](const WeightReport& weight) { return weight.zeros ? weight.elements() : 0; }));
}

std::string SmashReport::format() const {
  std::set<std::string> formats;
  for (const WeightReport& weight : weights) {
    if (!weight.kernel.empty()) formats.insert(weight.format.substr(0, weight.format.find('+')));
  }
  const auto is_float = [](const std::string& name) {
    return name == "f32" || name == "f16" || name == "bf16";
  };
  if (!std::ranges::all_of(formats, is_float)) std::erase_if(formats, is_float);
  return fmt::format("{}", fmt::join(formats, ","));
}

nlohmann::json SmashReport::to_json() const {
  const auto or_null = [](const std::string& text) {
    return text.empty() ? nullptr : nlohmann::json(text);
  };
  nlohmann::json list = nlohmann::json::array();
  for (const WeightReport& weight : weights) {
    list.push_back({{"name", weight.name},
                    {"tied", weight.tied},
                    {"shape", weight.shape},
                    {"role", to_string(weight.role)},
                    {"algorithm", or_null(weight.algorithm)},
                    {"skipped", or_null(weight.skipped)},
                    {"remark", or_null(weight.remark)},
                    {"safeguard", or_null(weight.safeguard)},
                    {"format", weight.format},
                    {"kernel", or_null(weight.kernel)},
                    {"bits", weight.bits()},
                    {"sparsity", weight.sparsity()},
                    {"error", weight.error ? nlohmann::json(*weight.error) : nullptr},
                    {"original_bytes", weight.original_bytes},
                    {"bytes", weight.bytes},
                    {"resident_bytes", weight.resident_bytes},
                    {"fused_calls", weight.fused_calls},
                    {"dense_fallbacks", weight.dense_fallbacks}});
  }
  nlohmann::json result = {{"weights", list},
                           {"warnings", warnings},
                           {"tensors", weights.size()},
                           {"format", or_null(format())},
                           {"bits", bits()},
                           {"sparsity", sparsity()},
                           {"original_bytes", original_bytes()},
                           {"bytes", bytes()},
                           {"resident_bytes", resident_bytes()},
                           {"dense_fallbacks", dense_fallbacks()}};
  if (!fused_ops.empty()) result["fused_ops"] = fused_ops;
  if (quality) result["quality"] = quality_json(*quality);
  if (plan) result["plan"] = plan->to_json();
  if (search) result["search"] = search_json(*search);
  if (slimming) result["slimming"] = *slimming;
  if (recovery) result["recovery"] = *recovery;
  return result;
}

}  // namespace torchsmash
