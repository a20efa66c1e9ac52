#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <iosfwd>
#include <string>
#include <vector>

#include "torchsmash/config/report.h"
#include "torchsmash/evaluation/agent.h"

namespace torchsmash {

/// Holds the results of several models side by side. The first model is the baseline.
struct EvaluationReport {
  struct Entry {
    Evaluation evaluation;

    /// Per-layer details for the HTML page, from `inspect` or `SmashedModel::report`. It may be
    /// empty.
    SmashReport weights = {};
  };

  std::vector<Entry> models;

  nlohmann::json to_json() const;

  /// Writes the report in the format that the extension names: `.html`, `.json` or `.csv`.
  void save(const std::filesystem::path& path) const;

 private:
  /// Returns a CSV row for each model and metric.
  std::string to_csv() const;

  /// Returns a self-contained page without scripts.
  std::string to_html() const;
};

/// Prints a table with a row for each metric and a column for each model.
std::ostream& operator<<(std::ostream& out, const EvaluationReport& report);

}  // namespace torchsmash
