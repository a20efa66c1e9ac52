// The attributes in which TorchScript keeps its step cache.
#pragma once

#include "torchsmash/torchscript/graphs.h"

namespace torchsmash {

inline constexpr const char* kStepInterval = "step_cache_interval";
inline constexpr const char* kStepAge =
    "step_cache_age";  ///< Calls since it was filled; 0 if empty.
inline constexpr const char* kStepShapes = "step_cache_shapes";
inline constexpr const char* kStepValues = "step_cache_values";

/// Does nothing to a module without one, and runs none of its code.
inline void reset_step_cache(const jit::Module& root) {
  if (!root.hasattr(kStepInterval)) return;
  root._ivalue()->setAttr(kStepAge, 0);
  root._ivalue()->setAttr(kStepShapes, c10::List<int64_t>());
  root._ivalue()->setAttr(kStepValues, c10::List<at::Tensor>());
}

/// Also resets the cache. Returns the earlier interval, which is 1 for a module without one.
inline int64_t set_step_interval(const jit::Module& root, int64_t interval) {
  if (!root.hasattr(kStepInterval)) return 1;
  const int64_t before = root.attr(kStepInterval).toInt();
  root._ivalue()->setAttr(kStepInterval, interval);
  reset_step_cache(root);
  return before;
}

}  // namespace torchsmash
