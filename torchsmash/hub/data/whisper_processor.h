#pragma once

#include "torchsmash/hub/data/processors.h"

namespace torchsmash::hub {

/// Computes the log-mel features of one window, to which it cuts or pads the sound.
class WhisperProcessor final : public ConfiguredProcessor {
 public:
  explicit WhisperProcessor(const Settings& settings);

  std::vector<at::Tensor> process(const std::vector<at::Tensor>& raw) const override;

  /// Converts float32 sound [samples, time] of any length to this processor's rate.
  at::Tensor resampled(const at::Tensor& sound, int64_t rate) const;

  /// Returns the features [samples, mels, frames] of all of such a sound, padded to at least one
  /// window.
  at::Tensor log_mel(const at::Tensor& sound) const;

  int64_t rate() const { return rate_; }
  int64_t window_samples() const { return seconds_ * rate_; }
  int64_t frame_samples() const { return hop_; }

 private:
  int64_t rate_;
  int64_t seconds_;
  int64_t fft_size_;
  int64_t hop_;
  at::Tensor filters_;
};

}  // namespace torchsmash::hub
