// The kinds of data that `load_data` tells apart.
#pragma once

#include <filesystem>

#include "torchsmash/hub/data/data.h"

namespace torchsmash::hub {

bool is_tensor_file(const std::filesystem::path& path);

/// Images or sound, in sets if it has the folders train, val and test.
DataModule read_media_folder(const std::filesystem::path& folder, const DataOptions& options);

/// Nothing unless the folder has the files of a dataset that has a name.
std::optional<DataModule> read_dataset_folder(const std::filesystem::path& folder,
                                              const DataOptions& options);

/// The folder with the dataset's files, downloaded if need be. Throws for an unknown name.
std::filesystem::path fetch_dataset(const std::string& name, const ProgressCallback& progress);

/// At most `max_samples` of the samples, in batches, through the processor.
DataModule from_raw_samples(int64_t count, std::function<Batch(int64_t)> read,
                            const DataOptions& options, nlohmann::json protocol);

}  // namespace torchsmash::hub
