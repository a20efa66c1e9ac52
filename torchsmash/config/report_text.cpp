// Formats a report as text.

#include "torchsmash/config/report.h"

#include <algorithm>
#include <map>
#include <ostream>
#include <sstream>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/config/report_text.h"

namespace torchsmash {
namespace {

/// "layers.12.fc" becomes "layers.*.fc".
std::string without_numbers(const std::string& name) {
  std::string pattern;
  for (size_t begin = 0; begin <= name.size();) {
    const size_t end = std::min(name.find('.', begin), name.size());
    const std::string part = name.substr(begin, end - begin);
    const bool is_number =
        !part.empty() && part.find_first_not_of("0123456789") == std::string::npos;
    pattern += (begin == 0 ? "" : ".") + (is_number ? "*" : part);
    begin = end + 1;
  }
  return pattern;
}

std::string note_of(const WeightReport& weight) {
  std::string notes;
  if (!weight.skipped.empty()) append(notes, "skipped: " + weight.skipped);
  if (weight.zeros) append(notes, fmt::format("{:.0f}% pruned", 100 * weight.sparsity()));
  append(notes, weight.remark);
  if (weight.safeguard != weight.skipped) append(notes, weight.safeguard);
  if (!weight.tied.empty()) append(notes, fmt::format("tied to {}", fmt::join(weight.tied, ", ")));
  if (weight.dense_fallbacks > 0)
    append(notes, fmt::format("{} dense fallbacks", weight.dense_fallbacks));
  return notes;
}

std::vector<std::string> row_of(const WeightReport& weight, int64_t count) {
  return {count == 1 ? weight.name : fmt::format("{} (x{})", without_numbers(weight.name), count),
          std::string(to_string(weight.role)),
          fmt::format("{}", fmt::join(weight.shape, "x")),
          weight.format,
          fmt::format("{:.2f}", weight.bits()),
          format_bytes(weight.bytes * count),
          weight.kernel,
          note_of(weight)};
}

void print_totals(std::ostream& out, const SmashReport& report) {
  out << fmt::format("Tensors: {} -> {} ({:.2f}x smaller, {:.2f} bits a weight); {} in memory\n",
                     format_bytes(report.original_bytes()), format_bytes(report.bytes()),
                     static_cast<double>(report.original_bytes()) /
                         static_cast<double>(std::max<int64_t>(1, report.bytes())),
                     report.bits(), format_bytes(report.resident_bytes()));
  if (report.sparsity() > 0) {
    out << fmt::format("Sparsity: {:.2f}% of the pruned weights\n", 100 * report.sparsity());
  }
  int64_t fused = 0;
  for (const WeightReport& weight : report.weights) fused += weight.fused_calls;
  if (fused + report.dense_fallbacks() > 0) {
    out << fmt::format("Calls: {} fused, {} dense fallbacks\n", fused, report.dense_fallbacks());
  }
  if (const auto& search = report.search) {
    out << fmt::format("Plan: predicted loss {:.3g} ({}, {})\n", search->chosen.loss,
                       search->distance, search->sensitivity);
    if (search->milliseconds) out << fmt::format("Latency: {:.3g} ms\n", *search->milliseconds);
    if (!search->quality.is_null()) out << "Held out: " << quality_text(search->quality) << '\n';
  }
  if (const auto& slimming = report.slimming) {
    out << fmt::format(
        "Channels: {:.1f}% of the MACs are removed\n",
        100 * (1 - static_cast<double>(slimming->macs_after) /
                       static_cast<double>(std::max<int64_t>(1, slimming->macs_before))));
  }
  if (const auto& recovery = report.recovery) {
    out << fmt::format("Distilled: held-out {} from {:.3g} to {:.3g}, at step {} of {}\n",
                       recovery->distance, recovery->before, recovery->after, recovery->best_step,
                       recovery->steps);
  }
  if (const auto& quality = report.quality; quality && !quality->outputs.empty()) {
    out << fmt::format("Loss: {}, on {} {} sample{}\n", loss_text(*quality), quality->samples,
                       quality->is_held_out ? "held-out" : "calibration",
                       quality->samples == 1 ? "" : "s");
  }
  for (const std::string& warning : report.warnings) out << "Warning: " << warning << '\n';
}

/// A remark, and all the weights that have it.
struct Remark {
  std::string text;
  std::vector<std::string> names;
  int64_t bytes = 0;
  bool is_safeguard = false;
};

/// Safeguards come first, and then what concerns most bytes. Biases and norms are never compressed,
/// so there is nothing to say of them.
std::vector<Remark> remarks_of(const SmashReport& report) {
  std::vector<Remark> remarks;
  for (const WeightReport& weight : report.weights) {
    const auto add = [&](const std::string& text, bool is_safeguard) {
      auto known = std::ranges::find(remarks, text, &Remark::text);
      if (known == remarks.end())
        known = remarks.insert(known, {.text = text, .is_safeguard = is_safeguard});
      known->names.push_back(weight.name);
      known->bytes += weight.original_bytes;
    };
    if (!weight.safeguard.empty()) add(weight.safeguard, true);
    if (!weight.remark.empty()) add(weight.remark, false);
    if (weight.shape.size() > 1 && !weight.skipped.empty() && weight.skipped != weight.safeguard)
      add("skipped: " + weight.skipped, false);
  }
  std::ranges::stable_sort(remarks, std::greater(), [](const Remark& remark) {
    return std::pair(remark.is_safeguard, remark.bytes);
  });
  return remarks;
}

std::string some_of(const std::vector<std::string>& names) {
  constexpr size_t kMaxNames = 3;
  if (names.size() <= kMaxNames) return fmt::format("{}", fmt::join(names, ", "));
  return fmt::format("{}, {} and {} more", names[0], names[1], names.size() - 2);
}

}  // namespace

std::string quality_text(const nlohmann::json& quality) {
  const auto number = [&](const char* key) { return quality.at(key).get<double>(); };
  return fmt::format(
      "{} {:.4g}{}, from {:.4g}: a loss of {:.3g}, where {:.3g} is allowed",
      quality.at("metric").get<std::string>(), number("value"),
      quality.at("stderr").is_null() ? "" : fmt::format(" ± {:.2g}", number("stderr")),
      number("original"), number("drop"), number("allowed"));
}

std::string loss_text(const QualityCheck& quality) {
  if (quality.outputs.empty()) return "no output to compare";
  const OutputLoss& worst =
      *std::ranges::max_element(quality.outputs, {}, &OutputLoss::share_of_bound);
  const std::string figure =
      std::isnan(worst.sqnr) ? "NaN, infinity or a missing tensor"
      : worst.is_integer
          ? fmt::format("{:.2g}% of the integers differ (the bound is 1%)", worst.share_of_bound())
      : worst.kl_divergence
          ? fmt::format("KL divergence {:.3g} (the bound is {})", *worst.kl_divergence,
                        OutputLoss::kMaxKlDivergence)
          : fmt::format("SQNR {:.1f} dB (the bound is {} dB)", worst.sqnr, OutputLoss::kMinSqnr);
  return quality.outputs.size() == 1
             ? figure
             : fmt::format("{} in the worst output, {:?}", figure, worst.output);
}

std::string summary_of(const SmashReport& report) {
  constexpr size_t kMaxRemarks = 10;
  std::ostringstream out;
  const std::vector<Remark> remarks = remarks_of(report);
  for (size_t i = 0; i < std::min(kMaxRemarks, remarks.size()); ++i)
    out << fmt::format("{}: {}\n", some_of(remarks[i].names), remarks[i].text);
  if (remarks.size() > kMaxRemarks)
    out << fmt::format("Remarks on smaller tensors, which the full report has: {}\n",
                       remarks.size() - kMaxRemarks);
  if (!remarks.empty()) out << '\n';
  print_totals(out, report);
  if (!report.quality) out << "Loss: not measured, as there was no data\n";
  std::vector<std::string> dense;
  for (const WeightReport& weight : report.weights) {
    if (weight.kernel == kDenseKernel) dense.push_back(weight.name);
  }
  out << "Dense fallbacks: " << (dense.empty() ? "none" : some_of(dense)) << '\n';
  return out.str();
}

std::ostream& operator<<(std::ostream& out, const SmashReport& report) {
  std::vector<std::pair<const WeightReport*, int64_t>> groups;
  std::map<std::vector<std::string>, size_t> index;
  for (const WeightReport& weight : report.weights) {
    const auto [place, is_new] = index.try_emplace(row_of(weight, 2), groups.size());
    if (is_new) groups.emplace_back(&weight, 0);
    ++groups[place->second].second;
  }
  std::vector<std::vector<std::string>> rows = {
      {"weight", "role", "shape", "format", "bits", "size", "kernel", "note"}};
  for (const auto& [weight, count] : groups) rows.push_back(row_of(*weight, count));
  out << format_table(rows) << '\n';
  if (!report.fused_ops.empty()) {
    rows = {{"fused ops", "count"}};
    for (const auto& [ops, count] : report.fused_ops) rows.push_back({ops, std::to_string(count)});
    out << format_table(rows) << '\n';
  }
  print_totals(out, report);
  return out;
}

}  // namespace torchsmash
