#include "torchsmash/pipeline/journal.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/io/model_file.h"
#include "torchsmash/model/fingerprint.h"
#include "torchsmash/pipeline/weight_report.h"

namespace torchsmash {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kExtension = ".torchsmash-layer";
constexpr const char* kWeight = "weight";
constexpr const char* kAttempt = "attempt.json";

std::string checksum_of(std::string_view bytes) { return Fingerprint().add_text(bytes).text(); }

std::string to_bytes(const Attempt& attempt) {
  json facts = {{"algorithm", attempt.report.algorithm},
                {"remark", attempt.remark},
                {"advice", attempt.advice}};
  if (attempt.report.zeros) facts["zeros"] = *attempt.report.zeros;
  if (attempt.report.error) facts["error"] = *attempt.report.error;
  ModelContents contents{.attachments = {{kAttempt, facts.dump()}}};
  if (!attempt.failed) contents.weights[kWeight] = attempt.weight;
  return to_safetensors(contents).to_bytes();
}

Attempt from_bytes(const std::string& bytes, const WeightReport& before) {
  const ModelFile file{SafetensorsReader(std::as_bytes(std::span(bytes)))};
  const json facts = parse_json(file.attachments().at(kAttempt), kAttempt);
  Attempt attempt{.report = before,
                  .remark = facts.at("remark"),
                  .advice = facts.at("advice"),
                  .failed = !file.has_parts(kWeight)};
  if (attempt.failed) return attempt;
  attempt.weight = file.read_weight(kWeight);
  attempt.bits = attempt.weight.bits;
  WeightReport& report = attempt.report;
  report.algorithm = facts.at("algorithm");
  describe(attempt.weight, report);
  report.zeros =
      facts.contains("zeros") ? std::optional(facts["zeros"].get<int64_t>()) : std::nullopt;
  if (facts.contains("error")) report.error = facts["error"].get<double>();
  return attempt;
}

}  // namespace

Attempt Journal::result_of(const WeightSlot& slot, const std::function<Attempt()>& compute) {
  if (folder_.empty() && collectives_.is_alone()) return compute();
  const bool keeps_files = !folder_.empty() && collectives_.is_first();
  const fs::path path = folder_ / fmt::format("{}-{}{}", fingerprint_, slot.index, kExtension);
  if (const std::string earlier = collectives_.broadcast(keeps_files ? read(path) : "");
      !earlier.empty()) {
    ++resumed_;
    return from_bytes(earlier, slot.report);
  }
  const std::string bytes = to_bytes(compute());
  if (keeps_files) write_whole_file(path, checksum_of(bytes) + bytes);
  // Processors that round differently would choose some other codes.
  return from_bytes(collectives_.broadcast(bytes), slot.report);
}

std::string Journal::read(const fs::path& path) {
  std::error_code absent;
  if (!fs::exists(path, absent)) return {};
  std::string bytes = read_file(path);
  const std::string checksum = bytes.substr(0, Fingerprint::kDigits);
  bytes.erase(0, checksum.size());
  if (checksum == checksum_of(bytes)) return bytes;
  damaged_.push_back(path.string());
  return {};
}

std::vector<std::string> Journal::warnings() const {
  std::vector<std::string> warnings;
  if (resumed_ > 0) {
    warnings.push_back(
        fmt::format("resumed: {} weights were taken from '{}'", resumed_, folder_.string()));
  }
  if (!damaged_.empty())
    warnings.push_back("damaged, and so calibrated again: " + first_of(damaged_));
  return warnings;
}

void remove_journals(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored)) return;
  for (const fs::path& file : fs::directory_iterator(folder, ignored)) {
    // A kill may have left one under its temporary name.
    if (file.filename().string().find(kExtension) != std::string::npos) fs::remove(file, ignored);
  }
  if (!fs::is_symlink(folder, ignored)) fs::remove(folder, ignored);
}

}  // namespace torchsmash
