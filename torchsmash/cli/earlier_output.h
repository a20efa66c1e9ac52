#pragma once

#include <filesystem>

namespace torchsmash::cli {

/// What a command writes.
enum class Written { kSmashedModel, kExport, kStatistics, kPlan, kReport };

/// Throws if a file is at `path` that is not an earlier output of the same kind, or is read-only.
/// With `force` it makes such a file writable instead.
void refuse_other_file(const std::filesystem::path& path, Written kind, bool force);

}  // namespace torchsmash::cli
