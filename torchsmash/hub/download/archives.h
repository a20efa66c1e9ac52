#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace torchsmash::hub {

/// The limit on a dataset's bytes, compressed or not. CIFAR-10, the largest, has 185 MB.
inline constexpr int64_t kLargestDataset = int64_t{1} << 30U;

/// Returns the files in a zip or tar archive, by their base names. A plain gzip file holds one
/// file, named like itself without ".gz".
std::map<std::string, std::string> read_archive(const std::filesystem::path& path);

}  // namespace torchsmash::hub
