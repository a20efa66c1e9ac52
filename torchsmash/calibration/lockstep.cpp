#include "torchsmash/calibration/lockstep.h"

#include <c10/core/DeviceGuard.h>

#include "torchsmash/device/cuda_backend.h"

namespace torchsmash {
namespace {

/// Each thread would keep up to 32 MiB for cuBLAS, though only one runs at a time.
void release_workspace(at::Device device) {
  if (!device.is_cuda()) return;
  const c10::DeviceGuard guard(device);
  cuda_backend(device).release_workspace();
}

}  // namespace

thread_local Lockstep::Stream* Lockstep::current_ = nullptr;

Lockstep::Stream::Stream(Side own_side, const std::function<void()>& body)
    : side(own_side), call([this, body] {
        current_ = this;
        body();
        release_workspace(device);
      }) {}

Lockstep::Lockstep(int64_t batches, bool with_reference, const std::function<void(int64_t)>& run,
                   std::optional<PausableCall::Duration> patience)
    : patience_(patience) {
  for (int64_t batch = 0; batch < batches; ++batch) {
    const auto body = [run, batch] { run(batch); };
    streams_.emplace_back(Side::kCompressed, body);
    if (with_reference) streams_.emplace_back(Side::kFloat, body);
  }
}

// A stuck call ends only after the one that holds its lock.
Lockstep::~Lockstep() {
  for (Stream& stream : streams_) stream.call.cancel();
}

std::optional<Lockstep::Side> Lockstep::side_of_this_thread() {
  return current_ == nullptr ? std::nullopt : std::optional(current_->side);
}

void Lockstep::stop_at(size_t layer, LayerCall call) {
  current_->layer = layer;
  current_->device = call.input.device();
  release_workspace(current_->device);
  current_->waiting = std::move(call);
  current_->call.pause();
}

std::optional<Lockstep::Stop> Lockstep::next(const Collectives& collectives) {
  int64_t first = INT64_MAX;
  for (Stream& stream : streams_) {
    is_stuck_ = !stream.layer && stream.call.resume(patience_) == PausableCall::State::kRunning;
    if (is_stuck_) return std::nullopt;
    if (stream.layer) first = std::min(first, static_cast<int64_t>(*stream.layer));
  }
  first = collectives.min(first);
  if (first == INT64_MAX) return std::nullopt;
  Stop stop{static_cast<size_t>(first)};
  bool previous_is_here = false;
  for (Stream& stream : streams_) {
    const bool is_here = stream.layer == stop.layer;
    if (is_here) {
      stream.layer.reset();
      LayerCall call = std::exchange(stream.waiting, {});
      if (stream.side == Side::kCompressed) {
        stop.calls.push_back(std::move(call));
      } else if (previous_is_here) {
        stop.calls.back().reference = call.input;
      }
    }
    previous_is_here = is_here;
  }
  return stop;
}

}  // namespace torchsmash
