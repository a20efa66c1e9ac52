#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <iosfwd>
#include <string>
#include <vector>

#include "torchsmash/config/report.h"
#include "torchsmash/evaluation/agent.h"

namespace torchsmash {

/// Several models' results side by side. The first is the one that the others are compared with.
struct EvaluationReport {
  struct Entry {
    Evaluation evaluation;

    /// For the HTML page's layers: from `inspect`, or from `SmashedModel::report`. May be empty.
    SmashReport weights = {};
  };

  std::vector<Entry> models;

  nlohmann::json to_json() const;

  /// In the format that the extension names: `.html`, `.json` or `.csv`.
  void save(const std::filesystem::path& path) const;

 private:
  /// A row for each model and metric.
  std::string to_csv() const;

  /// One page that needs no other file and runs no script.
  std::string to_html() const;
};

/// A table with a row for each metric and a column for each model.
std::ostream& operator<<(std::ostream& out, const EvaluationReport& report);

}  // namespace torchsmash
