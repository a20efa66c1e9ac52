#include "torchsmash/report/evaluation_report.h"

#include <ostream>
#include <ranges>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/base/text.h"
#include "torchsmash/evaluation/result_text.h"
#include "torchsmash/report/summary.h"

namespace torchsmash {
namespace {

/// Quotes a CSV field. Text that starts like a formula gets an apostrophe, so that a spreadsheet
/// does not run it.
std::string csv_cell(const std::string& text) {
  const std::string_view start = trim(text).substr(0, 1);
  std::string cell = start.find_first_of("=+-@") == 0 ? "\"'" : "\"";
  for (const char c : valid_utf8(text)) cell.append(c == '"' ? 2 : 1, c);
  return cell + '"';
}

}  // namespace

std::vector<const MetricResult*> metrics_in(const EvaluationReport& report) {
  std::vector<const MetricResult*> metrics;
  for (const EvaluationReport::Entry& entry : std::views::reverse(report.models)) {
    for (const MetricResult& result : entry.evaluation.metrics) {
      if (std::ranges::count(metrics, result.name, &MetricResult::name) == 0)
        metrics.push_back(&result);
    }
  }
  return metrics;
}

std::string report_format(const std::filesystem::path& path) {
  const std::string extension = normalized(path.extension().string());
  if (extension == ".htm") return "html";
  if (extension != ".html" && extension != ".json" && extension != ".csv")
    fail("a report's name must end in .html, .json or .csv, unlike '{}'", path.string());
  return extension.substr(1);
}

nlohmann::json EvaluationReport::to_json() const {
  nlohmann::json list = nlohmann::json::array();
  for (const Entry& entry : models) list.push_back(entry.evaluation.to_json());
  return {{"models", list}};
}

std::string EvaluationReport::to_csv() const {
  std::string text = "model,metric,value,stderr,unit,protocol\r\n";
  for (const Entry& entry : models) {
    for (const MetricResult& result : entry.evaluation.metrics) {
      text += fmt::format("{},{},{},{},{},{}\r\n", csv_cell(entry.evaluation.model),
                          csv_cell(result.name), result.value,
                          result.standard_error ? fmt::to_string(*result.standard_error) : "",
                          csv_cell(result.unit), csv_cell(json_text(result.protocol)));
    }
  }
  return text;
}

void EvaluationReport::save(const std::filesystem::path& path) const {
  const std::string format = report_format(path);
  write_whole_file(path, format == "html"  ? to_html()
                         : format == "csv" ? to_csv()
                                           : json_text(to_json(), 2) + '\n');
}

std::ostream& operator<<(std::ostream& out, const EvaluationReport& report) {
  std::vector<std::vector<std::string>> rows = {{"metric", "unit"}};
  for (const EvaluationReport::Entry& entry : report.models)
    rows[0].push_back(entry.evaluation.model);
  for (const MetricResult* metric : metrics_in(report)) {
    std::vector<std::string> values = {metric->name, metric->unit};
    std::vector<std::string> speeds = {"", ""};
    for (const auto& [evaluation, weights] : report.models) {
      const bool has = evaluation.contains(metric->name);
      values.push_back(has ? value_text(evaluation[metric->name]) : "-");
      speeds.push_back(has ? speed_text(evaluation[metric->name]) : "");
    }
    rows.push_back(values);
    if (!std::ranges::all_of(speeds, std::ranges::empty)) rows.push_back(speeds);
  }
  return out << format_table(rows);
}

}  // namespace torchsmash
