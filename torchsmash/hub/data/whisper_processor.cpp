#include <ATen/ATen.h>

#include <cmath>
#include <numbers>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/data/processors.h"

namespace torchsmash::hub {
namespace {

/// Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
at::Tensor mel_filters(int64_t mels, int64_t window, int64_t rate) {
  const double log_step = std::log(6.4) / 27;
  const at::Tensor steps =
      at::linspace(0, 15 + std::log(8.0) / log_step, mels + 2, at::kDouble);  // To 8 kHz.
  const at::Tensor corners =
      at::where(steps.lt(15), steps / 15, ((steps - 15) * log_step).exp()).mul(1000).unsqueeze(1);
  const at::Tensor hertz = at::linspace(0, rate / 2, window / 2 + 1, at::kDouble);
  const at::Tensor low = corners.narrow(0, 0, mels);
  const at::Tensor peak = corners.narrow(0, 1, mels);
  const at::Tensor high = corners.narrow(0, 2, mels);
  const at::Tensor triangles =
      at::minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).relu();
  return (triangles * 2 / (high - low)).to(at::kFloat);
}

/// Resamples by sinc interpolation with a Hann window.
at::Tensor resampled(const at::Tensor& sound, int64_t from, int64_t to) {
  constexpr double kZeroCrossings = 32;
  constexpr int64_t kAtOnce = 8192;
  const double ratio = static_cast<double>(from) / static_cast<double>(to);
  const double cutoff = 0.97 / std::max(1.0, ratio);
  const auto reach = static_cast<int64_t>(kZeroCrossings / cutoff) + 1;
  const at::Tensor padded = at::constant_pad_nd(sound, {reach, reach});
  std::vector<at::Tensor> parts;
  for (const at::Tensor& places :
       (at::arange((sound.size(1) * to - 1) / from + 1, at::kDouble) * ratio).split(kAtOnce)) {
    const at::Tensor taps = places.floor().unsqueeze(1) + at::arange(-reach, reach + 1);
    const at::Tensor distances = ((taps - places.unsqueeze(1)) * cutoff)
                                     .clamp(-kZeroCrossings, kZeroCrossings)
                                     .to(at::kFloat);
    const at::Tensor weights = cutoff * distances.sinc() *
                               (distances * (std::numbers::pi / 2 / kZeroCrossings)).cos().square();
    const at::Tensor neighbours = padded.index_select(1, (taps + reach).to(at::kLong).flatten());
    parts.push_back((neighbours.unflatten(1, taps.sizes()) * weights).sum(2));
  }
  return at::cat(parts, 1);
}

class WhisperProcessor final : public ConfiguredProcessor {
 public:
  explicit WhisperProcessor(const Settings& settings)
      : rate_(settings.size("sampling_rate", 16000, 192000)),
        seconds_(settings.size("chunk_length", 30, 600)),
        window_(settings.size("n_fft", 400, std::min<int64_t>(rate_, 16384))),
        hop_(settings.size("hop_length", 160, window_)),
        filters_(mel_filters(settings.size("feature_size", 80, 1024), window_, rate_)) {
    if (rate_ < 1000) settings.refuse("sampling_rate", "at least 1000");
    constexpr int64_t kMaxValues = int64_t{1} << 27U;  // Whisper's own frames hold 1.2 million.
    const int64_t frames = seconds_ * rate_ / hop_;
    if (frames < 2 || frames * std::max(window_, filters_.size(0)) > kMaxValues)
      settings.refuse("hop_length",
                      fmt::format("one that gives 2 frames or more, with at most {} values in all",
                                  kMaxValues));
    for (const char* key : {"padding_value", "dither"}) settings.require(key, 0);
    settings.require("padding_side", "right");
  }

  std::vector<at::Tensor> process(const std::vector<at::Tensor>& raw) const override {
    at::Tensor sound = raw.at(0);
    if (!sound.is_floating_point() || sound.dim() != 2 || sound.numel() == 0) {
      fail("Whisper's processor takes float sound [samples, time], not {} of shape {}",
           c10::toString(sound.scalar_type()), sound.sizes().vec());
    }
    const int64_t rate = raw.size() > 1 ? raw[1].max().item<int64_t>() : rate_;
    if (rate < 1000 || rate > 1'000'000 || (raw.size() > 1 && raw[1].ne(rate).any().item<bool>()))
      fail("the sound of a batch needs one rate, from 1 kHz to 1 MHz");
    sound = sound.slice(1, 0, seconds_ * rate).to(at::kFloat);
    if (rate != rate_) sound = resampled(sound, rate, rate_);
    sound = at::constant_pad_nd(sound, {0, seconds_ * rate_ - sound.size(1)});
    const at::Tensor frames = at::reflection_pad1d(sound, {window_ / 2, window_ / 2})
                                  .unfold(1, window_, hop_)
                                  .slice(1, 0, -1);
    const at::Tensor power = at::fft_rfft(frames * at::hann_window(window_)).abs().square();
    const at::Tensor logs = filters_.matmul(power.mT()).clamp_min(1e-10).log10();
    return {(at::maximum(logs, logs.amax({1, 2}, /*keepdim=*/true) - 8) + 4) / 4};
  }

 private:
  int64_t rate_;
  int64_t seconds_;
  int64_t window_;
  int64_t hop_;
  at::Tensor filters_;
};

}  // namespace

std::shared_ptr<ConfiguredProcessor> whisper_processor(const Settings& settings) {
  return std::make_shared<WhisperProcessor>(settings);
}

}  // namespace torchsmash::hub
