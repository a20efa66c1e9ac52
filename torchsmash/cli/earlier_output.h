#pragma once

#include <filesystem>

namespace torchsmash::cli {

/// The kinds of file that a command writes.
enum class Written { kSmashedModel, kExport, kStatistics, kPlan, kReport };

/// Throws if the file at `path` is read-only, or is not an earlier output of the same kind. With
/// `force`, it makes the file writable instead.
void refuse_other_file(const std::filesystem::path& path, Written kind, bool force);

}  // namespace torchsmash::cli
