// The readers among which `load_data` chooses.
#pragma once

#include <filesystem>

#include "torchsmash/hub/data/data.h"

namespace torchsmash::hub {

bool is_tensor_file(const std::filesystem::path& path);

/// Reads a folder of images or audio. It has splits if it has the subfolders train, val and test.
DataModule read_media_folder(const std::filesystem::path& folder, const DataOptions& options);

struct SoundFile {
  std::filesystem::path path;
  std::optional<std::string> label;  ///< From `labels.csv`.
};

/// Lists the sound in a folder, or in its split for calibration or for testing. There is at least
/// one.
std::vector<SoundFile> list_sounds(const std::filesystem::path& folder, bool for_calibration);

/// Reads the files of a named dataset. Returns nothing if the folder has none.
std::optional<DataModule> read_dataset_folder(const std::filesystem::path& folder,
                                              const DataOptions& options);

/// Returns the folder with a dataset's files, downloaded if need be. Throws for an unknown name.
std::filesystem::path fetch_dataset(const std::string& name, const ProgressCallback& progress);

/// Takes at most `max_samples` samples, applies the processor, and batches them.
DataModule from_raw_samples(int64_t count, std::function<Batch(int64_t)> read,
                            const DataOptions& options, nlohmann::json protocol);

}  // namespace torchsmash::hub
