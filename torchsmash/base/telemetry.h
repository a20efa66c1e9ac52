// Counts of smash, load, save and call, as Prometheus text. They go to a file, and nowhere else.
#pragma once

#include <filesystem>

namespace torchsmash {

/// Starts counting, on top of the counts that `path` already has. It refuses a file that holds
/// anything else. The file is updated after each smash, load and save, after calls at most once a
/// second, and when the program ends.
void start_telemetry(const std::filesystem::path& path);

/// Updates the file and stops counting. Only this reports a file that cannot be written.
void stop_telemetry();

}  // namespace torchsmash
