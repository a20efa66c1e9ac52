#include <cmath>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/evaluation/result_text.h"
#include "torchsmash/report/plots.h"
#include "torchsmash/report/summary.h"

namespace torchsmash {
namespace {

using Entry = EvaluationReport::Entry;

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>torchsmash report</title>
<style>
:root { color-scheme: light dark; --faint: #8884; --soft: color-mix(in srgb, CanvasText 62%, Canvas); }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 1.5em auto; padding: 0 1em; }
h1 { font-size: 1.5em; margin: 0; } h2 { font-size: 1.15em; margin: 1.4em 0 .5em; }
h3 { font-size: 1em; margin: 1em 0 .4em; overflow-wrap: anywhere; }
p, small, summary { color: var(--soft); } p { margin: .3em 0 .8em; } small { display: block; font-weight: normal; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .35em .7em; border-bottom: 1px solid var(--faint); text-align: left; vertical-align: top; }
.results td + td { white-space: nowrap; } td:first-child { overflow-wrap: anywhere; min-width: 11em; }
.key { display: inline-block; width: 1.4em; border-radius: 1em; color: #fff; text-align: center; margin-right: .5em; }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 440px), 1fr)); gap: .8em 2em; }
text { font-size: 12px; fill: var(--soft); stroke: none; } .grid { stroke: var(--faint); }
.title { font-size: 13px; fill: CanvasText; } .end { text-anchor: end; } .middle, .number { text-anchor: middle; }
.number { fill: #fff; font-size: 11px; }
</style></head><body>
<h1>torchsmash report</h1>
)";

/// Returns a table cell, and escapes both `text` and `note`.
std::string cell(const std::string& text, const std::string& note = "",
                 std::string_view tag = "td") {
  return fmt::format("<{0}>{1}{2}</{0}>", tag, escape_html(text),
                     note.empty() ? "" : "<small>" + escape_html(note) + "</small>");
}

std::string row(const std::vector<std::string>& texts, std::string_view tag = "td") {
  std::string cells;
  for (const std::string& text : texts) cells += cell(text, "", tag);
  return "<tr>" + cells + "</tr>\n";
}

std::string table(const std::string& rows, std::string_view style = "list") {
  return fmt::format("<div class=\"wide\"><table class=\"{}\">\n{}</table></div>\n", style, rows);
}

std::string keyed_name(const EvaluationReport& report, size_t index) {
  return fmt::format(R"(<span class="key" style="background:{}">{}</span>{})", series_colour(index),
                     index + 1, escape_html(report.models[index].evaluation.model));
}

/// Returns zero if the size is unknown.
double megabytes(const Entry& entry) {
  return entry.evaluation.contains("disk_memory")
             ? entry.evaluation["disk_memory"].value
             : static_cast<double>(entry.weights.bytes()) / 1e6;
}

std::string size_cell(const Entry& entry, const Entry& first) {
  const double size = megabytes(entry);
  if (size == 0) return cell("-");
  const bool compares = &entry != &first && megabytes(first) > 0;
  return cell(fmt::format("{:.4g}", size),
              compares ? fmt::format("{:.1f}% of the first", 100 * size / megabytes(first)) : "");
}

std::string results(const EvaluationReport& report) {
  std::vector<const MetricResult*> metrics = metrics_in(report);
  std::erase_if(metrics, [](const MetricResult* metric) { return metric->name == "disk_memory"; });
  std::string rows = "<tr>" + cell("model", "", "th") + cell("size", "MB ↓", "th");
  for (const MetricResult* metric : metrics)
    rows += cell(metric->name, metric->unit + (metric->higher_is_better ? " ↑" : " ↓"), "th");
  rows += "</tr>\n";
  for (size_t i = 0; i < report.models.size(); ++i) {
    const Evaluation& evaluation = report.models[i].evaluation;
    rows += "<tr><td>" + keyed_name(report, i) + "</td>" +
            size_cell(report.models[i], report.models[0]);
    for (const MetricResult* metric : metrics) {
      rows += evaluation.contains(metric->name)
                  ? cell(value_text(evaluation[metric->name]), speed_text(evaluation[metric->name]))
                  : cell("-");
    }
    rows += "</tr>\n";
  }
  return "<p>Values are ± one standard error, and arrows point to the better side. Comparisons are "
         "with the first model.</p>\n" +
         table(rows, "results");
}

/// Draws a scatter plot for each metric that scores outputs.
std::string size_against_quality(const EvaluationReport& report) {
  std::string plots;
  for (const MetricResult* metric : metrics_in(report)) {
    if (!metric->protocol.contains("call_type")) continue;
    std::vector<PlotPoint> points;
    for (size_t i = 0; i < report.models.size(); ++i) {
      const Evaluation& evaluation = report.models[i].evaluation;
      PlotPoint point{i, evaluation.model, megabytes(report.models[i])};
      if (evaluation.contains(metric->name)) {
        point.y = evaluation[metric->name].value;
        point.error = evaluation[metric->name].standard_error.value_or(0);
      }
      if (point.x > 0 && std::isfinite(point.x + point.y.value_or(0) + point.error))
        points.push_back(point);
    }
    plots += scatter_plot(points, "size, MB",
                          fmt::format("{}, {} ({} is better)", metric->name, metric->unit,
                                      metric->higher_is_better ? "higher" : "lower"));
  }
  return plots.empty()
             ? ""
             : "<h2>Size against quality</h2>\n<div class=\"plots\">" + plots + "</div>\n";
}

std::string budget_curves(const EvaluationReport& report) {
  std::string plots;
  for (size_t i = 0; i < report.models.size(); ++i) {
    const std::optional<SearchReport>& search = report.models[i].weights.search;
    if (!search) continue;
    std::vector<std::array<double, 2>> curve;
    for (const SearchReport::Point& point : search->curve)
      curve.push_back({point.file_bytes / 1e6, point.loss});
    plots += curve_plot(curve,
                        {i, report.models[i].evaluation.model, search->chosen.file_bytes / 1e6,
                         search->chosen.loss},
                        "file size, MB",
                        fmt::format("predicted loss of the best plan ({}, {})", search->distance,
                                    search->sensitivity));
  }
  return plots.empty() ? "" : "<h2>Other budgets</h2>\n<div class=\"plots\">" + plots + "</div>\n";
}

std::string layers_of(const EvaluationReport& report, size_t index) {
  std::vector<Bar> bits;
  std::vector<Bar> errors;
  std::string rows = row({"weight", "shape", "format", "bits", "size", "error", "note"}, "th");
  for (const WeightReport& weight : report.models[index].weights.weights) {
    if (weight.shape.size() < 2) continue;
    bits.push_back({weight.name, weight.bits()});
    errors.push_back({weight.name, 100 * weight.error.value_or(0)});
    rows += row({weight.name, fmt::format("{}", fmt::join(weight.shape, "×")), weight.format,
                 fmt::format("{:.2f}", weight.bits()), format_bytes(weight.bytes),
                 weight.error ? fmt::format("{:.2f}%", 100 * *weight.error) : "-",
                 weight.skipped.empty() ? weight.remark : weight.skipped});
  }
  if (bits.empty()) return {};
  std::string plots;
  if (std::ranges::any_of(errors, &Bar::value) || !report.models[index].weights.format().empty())
    plots = bar_plot(bits, index, "stored bits for each value, by weight");
  if (std::ranges::any_of(errors, &Bar::value))
    plots += bar_plot(errors, index, "error, % of the weight's norm");
  return fmt::format(
      "<h3>{}</h3>\n<div class=\"plots\">{}</div>\n"
      "<details><summary>{} weights</summary>{}</details>\n",
      keyed_name(report, index), plots, bits.size(), table(rows));
}

std::string protocols(const EvaluationReport& report) {
  std::string rows;
  for (const auto& [evaluation, weights] : report.models) {
    for (const MetricResult& result : evaluation.metrics)
      rows += row({evaluation.model, result.name, protocol_text(result)});
  }
  return "<h2>Protocols</h2>\n" +
         table(row({"model", "metric", "how it was measured"}, "th") + rows);
}

}  // namespace

std::string EvaluationReport::to_html() const {
  std::string layers;
  for (size_t i = 0; i < models.size(); ++i) layers += layers_of(*this, i);
  return fmt::format("{}{}{}{}{}{}</body></html>\n", kHead, results(*this),
                     size_against_quality(*this) + budget_curves(*this),
                     layers.empty() ? "" : "<h2>Layers</h2>\n", layers, protocols(*this));
}

}  // namespace torchsmash
