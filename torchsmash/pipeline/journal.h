#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "torchsmash/distributed/collectives.h"
#include "torchsmash/pipeline/weight_encoder.h"

namespace torchsmash {

/// Ensures that a calibrated weight has the same result in all processes and in a resumed run. Only
/// the first process reads and writes the folder, which holds a file for each weight: a checksum
/// followed by a model file.
class Journal {
 public:
  /// `folder` may be empty. `fingerprint` covers all that the outcomes depend on.
  Journal(std::filesystem::path folder, std::string fingerprint, Collectives collectives)
      : folder_(std::move(folder)),
        fingerprint_(std::move(fingerprint)),
        collectives_(std::move(collectives)) {}

  /// Returns an earlier run's result, if there is one. Otherwise it calls `compute`, stores the
  /// first process's outcome, and returns that in all of them.
  Attempt result_of(const WeightSlot& slot, const std::function<Attempt()>& compute);

  /// Reports how many results came from an earlier run, and which of its files were damaged.
  std::vector<std::string> warnings() const;

 private:
  /// Returns the model file in `path`, or an empty string if it is absent or damaged.
  std::string read(const std::filesystem::path& path);

  std::filesystem::path folder_;
  std::string fingerprint_;
  Collectives collectives_;
  int64_t resumed_ = 0;
  std::vector<std::string> damaged_;
};

/// Removes the files of all journals in `folder`, and the folder if it holds no others.
void remove_journals(const std::filesystem::path& folder);

}  // namespace torchsmash
