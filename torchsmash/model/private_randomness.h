#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>

namespace torchsmash {

/// While this lives, ops on this thread that would draw from the default CPU generator draw from a
/// generator of its own, which always starts from the same seed. A random model thus repeats its
/// draws in each scope, and other threads are not disturbed.
class PrivateRandomness {
 public:
  PrivateRandomness();
  PrivateRandomness(const PrivateRandomness&) = delete;
  PrivateRandomness& operator=(const PrivateRandomness&) = delete;
  ~PrivateRandomness();

 private:
  std::optional<at::Generator> outer_;
  c10::impl::IncludeDispatchKeyGuard included_;
};

}  // namespace torchsmash
