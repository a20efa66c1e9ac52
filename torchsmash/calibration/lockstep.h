#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "torchsmash/calibration/layer_inputs.h"
#include "torchsmash/calibration/pausable_call.h"

namespace torchsmash {

/// Runs one call of a model for each batch. The calls take turns, and all pause before the same
/// layer.
class Lockstep {
 public:
  /// Whose weights a call runs on.
  enum class Side { kCompressed, kFloat };

  /// Calls `run(batch)` for each batch, and with `with_reference` again on the float side.
  /// No call may take longer than `patience` from one stop to the next.
  Lockstep(int64_t batches, bool with_reference, const std::function<void(int64_t)>& run,
           std::optional<PausableCall::Duration> patience = std::nullopt);
  Lockstep(const Lockstep&) = delete;
  Lockstep& operator=(const Lockstep&) = delete;
  ~Lockstep();

  /// Returns nothing unless this thread runs a call of some `Lockstep`.
  static std::optional<Side> side_of_this_thread();

  /// Pauses the current call, whose thread is about to use `layer`.
  static void stop_at(size_t layer, LayerCall call);

  struct Stop {
    size_t layer = 0;
    std::vector<LayerCall> calls;  ///< In the order of the batches that came to it.
  };

  /// Resumes the calls of the last stop. If batches take different paths, the next stop is the
  /// layer with the lowest index. Returns nothing once all calls have ended, or one is stuck. The
  /// calls of other processes count too, so a stop may have none from this process.
  std::optional<Stop> next(const Collectives& collectives = {});

  bool is_stuck() const { return is_stuck_; }

 private:
  struct Stream {
    Stream(Side own_side, const std::function<void()>& body);

    Side side;
    std::optional<size_t> layer;   ///< The layer at which it is paused.
    at::Device device = at::kCPU;  ///< The device of the last layer that it reached.
    LayerCall waiting;
    PausableCall call;
  };

  static thread_local Stream* current_;

  std::deque<Stream> streams_;  ///< A batch's float stream follows its compressed one.
  std::optional<PausableCall::Duration> patience_;
  bool is_stuck_ = false;
};

}  // namespace torchsmash
