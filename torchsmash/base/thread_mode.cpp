#include "torchsmash/base/thread_mode.h"

namespace torchsmash {
namespace {

thread_local unsigned active_modes = 0;

}  // namespace

ThreadMode::ThreadMode(Kind kind) : outer_(active_modes) { active_modes |= 1U << kind; }
ThreadMode::~ThreadMode() { active_modes = outer_; }

bool ThreadMode::has(Kind kind) { return (active_modes >> kind & 1U) != 0; }

}  // namespace torchsmash
