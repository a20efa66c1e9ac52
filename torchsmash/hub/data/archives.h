#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace torchsmash::hub {

/// The files in a zip or tar archive, by their names without folders. A file that is only gzipped
/// holds one, under its own name without ".gz".
std::map<std::string, std::string> read_archive(const std::filesystem::path& path);

}  // namespace torchsmash::hub
