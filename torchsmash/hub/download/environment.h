#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace torchsmash::hub {

/// The settings that Python's `huggingface_hub` takes from the environment, read the same way.
struct Environment {
  std::string endpoint;   ///< It has no trailing slash.
  std::string token;      ///< Empty for anonymous access.
  std::string ca_bundle;  ///< Empty for libcurl's own certificates.
  std::filesystem::path cache;
  bool offline = false;
  std::chrono::seconds metadata_timeout{};  ///< Limits a whole HEAD request.
  std::chrono::seconds download_timeout{};  ///< Limits how long a download may stall.
};

Environment read_environment();

/// Says where the named datasets are downloaded from and cached.
struct DatasetEnvironment {
  std::filesystem::path cache;
  std::string mirror;  ///< Empty for each dataset's own host.
};

DatasetEnvironment read_dataset_environment();

}  // namespace torchsmash::hub
