#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace torchsmash::hub {

/// In bytes, packed or not. CIFAR-10, the largest, has 185 MB.
inline constexpr int64_t kLargestDataset = int64_t{1} << 30U;

/// The files in a zip or tar archive, by their names without folders. A file that is only gzipped
/// holds one, under its own name without ".gz".
std::map<std::string, std::string> read_archive(const std::filesystem::path& path);

}  // namespace torchsmash::hub
