#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

namespace torchsmash {

/// A coroutine that is implemented with a thread. It runs only while its owner waits, and with the
/// LibTorch modes and streams that the owner had at construction.
class PausableCall {
 public:
  using Duration = std::chrono::steady_clock::duration;
  enum class State { kPaused, kRunning, kEnded };

  /// The call starts paused.
  explicit PausableCall(std::function<void()> body);
  PausableCall(const PausableCall&) = delete;
  PausableCall& operator=(const PausableCall&) = delete;
  ~PausableCall();

  /// Runs the call to its next pause or its end, and rethrows what it throws. `kRunning` means that
  /// it took longer than `patience`; it can then only be cancelled.
  State resume(std::optional<Duration> patience = std::nullopt);

  /// Is called by the body to pause itself. Throws once the call is cancelled.
  void pause();

  /// Does not wait for the body to unwind.
  void cancel();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  State state_ = State::kRunning;
  bool is_cancelled_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace torchsmash
