// Resolves a config into the algorithms that run, and answers questions about it as a whole.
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

/// Adds the algorithms of the default with data, which starts with `kCalibratedBits`.
inline constexpr int kCalibratedBits = 5;
void add_calibrated_default(SmashConfig& config, int bits);

/// The passes that have work to do, in the order of the algorithm table.
std::vector<PassStep> passes_of(const SmashConfig& config);

bool has_phase(const SmashConfig& config, Phase phase);
bool has_stage(const SmashConfig& config, Stage stage);
bool has_quantizer(const SmashConfig& config);

/// Returns the files that the options of the config's steps name.
std::vector<std::filesystem::path> option_files(const SmashConfig& config);

/// Returns the first step that needs calibration data, or null if there is none.
const SmashConfig::Step* calibrated_step(const SmashConfig& config);

}  // namespace torchsmash
