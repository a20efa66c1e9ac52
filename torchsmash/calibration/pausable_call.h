#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

namespace torchsmash {

/// A call that can stop midway, and go on later. It has a thread for its stack, but runs only while
/// its owner waits, and with the LibTorch modes and streams that the owner had when it made this.
class PausableCall {
 public:
  using Duration = std::chrono::steady_clock::duration;
  enum class State { kPaused, kRunning, kEnded };

  /// It starts paused.
  explicit PausableCall(std::function<void()> body);
  PausableCall(const PausableCall&) = delete;
  PausableCall& operator=(const PausableCall&) = delete;
  ~PausableCall();

  /// Runs it to its next pause or its end, and rethrows what it throws. `kRunning` says that it
  /// took longer than `patience`; it can then only be cancelled.
  State resume(std::optional<Duration> patience = std::nullopt);

  /// For the body to call. Throws once the call is cancelled.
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
