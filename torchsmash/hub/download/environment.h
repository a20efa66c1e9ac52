#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace torchsmash::hub {

/// The settings that Python's `huggingface_hub` takes from the environment, read the same way.
struct Environment {
  std::string endpoint;   ///< Without a slash at the end.
  std::string token;      ///< Empty for anonymous access.
  std::string ca_bundle;  ///< Empty for libcurl's own certificates.
  std::filesystem::path cache;
  bool offline = false;
  std::chrono::seconds metadata_timeout{};  ///< For the whole of a HEAD request.
  std::chrono::seconds download_timeout{};  ///< For a download that makes no progress.
};

Environment read_environment();

/// Where the datasets that have names come from, and where they are kept.
struct DatasetEnvironment {
  std::filesystem::path cache;
  std::string mirror;  ///< Empty for each dataset's own host.
};

DatasetEnvironment read_dataset_environment();

}  // namespace torchsmash::hub
