#include "torchsmash/calibration/pausable_call.h"

#include <ATen/Parallel.h>

#include <stdexcept>
#include <utility>

#include "torchsmash/runtime/caller_state.h"

// Only LLVM's and Intel's OpenMP have it.
extern "C" [[gnu::weak]] void kmp_set_blocktime(int milliseconds);

namespace torchsmash {

PausableCall::PausableCall(std::function<void()> body) {
  thread_ = std::thread([this, call = std::move(body), owner = CallerState()] {
    std::exception_ptr failure;
    try {
      const CallerState::Guard as_owner(owner);
      pause();
      at::init_num_threads();
      // Each thread has workers of its own, which would otherwise spin while it is paused.
      if (kmp_set_blocktime != nullptr) kmp_set_blocktime(0);
      call();
    } catch (...) {
      failure = std::current_exception();
    }
    const std::scoped_lock lock(mutex_);
    failure_ = failure;
    state_ = State::kEnded;
    changed_.notify_all();
  });
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return state_ != State::kRunning; });
}

PausableCall::~PausableCall() {
  cancel();
  thread_.join();
}

PausableCall::State PausableCall::resume(std::optional<Duration> patience) {
  std::unique_lock lock(mutex_);
  if (state_ == State::kPaused) state_ = State::kRunning;
  changed_.notify_all();
  const auto has_stopped = [this] { return state_ != State::kRunning; };
  if (patience) {
    changed_.wait_for(lock, *patience, has_stopped);
  } else {
    changed_.wait(lock, has_stopped);
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  return state_;
}

void PausableCall::pause() {
  std::unique_lock lock(mutex_);
  state_ = State::kPaused;
  changed_.notify_all();
  changed_.wait(lock, [this] { return state_ == State::kRunning || is_cancelled_; });
  if (is_cancelled_) throw std::runtime_error("the calibration needs no more of this call");
}

void PausableCall::cancel() {
  const std::scoped_lock lock(mutex_);
  is_cancelled_ = true;
  changed_.notify_all();
}

}  // namespace torchsmash
