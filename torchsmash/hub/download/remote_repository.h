#pragma once

#include <memory>
#include <string>

#include "torchsmash/base/error.h"
#include "torchsmash/base/progress.h"
#include "torchsmash/hub/download/model_id.h"
#include "torchsmash/hub/download/repository.h"

namespace torchsmash::hub {

/// Thrown if the hub cannot be reached, and the cache does not say whether the file exists.
class NotCached : public Error {
 public:
  explicit NotCached(const std::string& message) : Error(Kind::kSystem, message) {}
};

/// Thrown if the hub was reached but gave no definite answer, so the file may well exist.
class Outage : public NotCached {
 public:
  using NotCached::NotCached;
};

/// Opens a repository on the hub through the cache. The first response pins the commit.
std::unique_ptr<Repository> open_remote_repository(ModelId id, ProgressCallback progress);

}  // namespace torchsmash::hub
