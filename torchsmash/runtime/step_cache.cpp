#include "torchsmash/runtime/step_cache.h"

#include <ATen/core/grad_mode.h>

#include "torchsmash/base/fail.h"

namespace torchsmash {

StepCache::StepCache(int64_t interval) : interval_(interval) {
  if (interval < 1) fail("the interval of a step cache must be 1 or more, not {}", interval);
}

void StepCache::reset() {
  age_ = 0;
  stored_ = {};
}

bool StepCache::take_step(const std::vector<std::vector<int64_t>>& shapes) {
  if (age_ == 0 || age_ >= interval_ || shapes != shapes_) return false;
  ++age_;
  return true;
}

void StepCache::store(const c10::IValue& output, std::vector<std::vector<int64_t>> shapes) {
  const at::NoGradGuard no_grad;
  stored_ = output.deepcopy();  // The model may go on to change its own in place.
  shapes_ = std::move(shapes);
  age_ = 1;
}

}  // namespace torchsmash
