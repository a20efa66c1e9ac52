#pragma once

#include <memory>
#include <string>

#include "torchsmash/base/error.h"
#include "torchsmash/base/progress.h"
#include "torchsmash/hub/download/model_id.h"
#include "torchsmash/hub/download/repository.h"

namespace torchsmash::hub {

/// The hub could not be asked, and the cache does not say whether the file exists.
class NotCached : public Error {
 public:
  explicit NotCached(const std::string& message) : Error(Kind::kSystem, message) {}
};

/// The hub was there but gave no verdict, so the file may well exist.
class Outage : public NotCached {
 public:
  using NotCached::NotCached;
};

/// A repository on the hub, seen through the cache. Its first answer fixes the commit for the rest.
std::unique_ptr<Repository> open_remote_repository(ModelId id, ProgressCallback progress);

}  // namespace torchsmash::hub
