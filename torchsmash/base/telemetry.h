// Counts uses of smash, load, save and call in the Prometheus text format. The counts go to a local
// file, and nowhere else.
#pragma once

#include <filesystem>

namespace torchsmash {

/// Starts counting, adding to the counts already in `path`. It rejects a file that holds anything
/// else. The file is updated after each smash, load and save, after calls at most once a second,
/// and when the program ends.
void start_telemetry(const std::filesystem::path& path);

/// Updates the file and stops counting. Only this function reports a file that cannot be written.
void stop_telemetry();

}  // namespace torchsmash
