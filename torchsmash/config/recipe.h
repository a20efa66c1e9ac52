// What a config asks for as a whole.
#pragma once

#include <filesystem>
#include <vector>

#include "torchsmash/config/config.h"

namespace torchsmash {

/// A whole-model algorithm of a config, with a value for every option.
struct PassStep {
  const Algorithm* algorithm;
  nlohmann::json options;

  const Pass& pass() const { return *algorithm->pass; }
};

/// A config as `smash` runs it.
struct Recipe {
  /// Fills in the default algorithms for a config that has none, and a quantizer for algorithms
  /// that only serve one. Throws for algorithms that cannot run together.
  explicit Recipe(SmashConfig given);

  SmashConfig config;
  bool is_default;
  std::vector<PassStep> passes;
};

/// The passes that have work to do, in the order of the algorithm table.
std::vector<PassStep> passes_of(const SmashConfig& config);

bool has_phase(const SmashConfig& config, Phase phase);
bool has_stage(const SmashConfig& config, Stage stage);
bool has_quantizer(const SmashConfig& config);

/// The files that the options of its steps name.
std::vector<std::filesystem::path> option_files(const SmashConfig& config);

/// The first step that needs data; null if there is none.
const SmashConfig::Step* calibrated_step(const SmashConfig& config);

}  // namespace torchsmash
