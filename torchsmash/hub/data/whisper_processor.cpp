#include "torchsmash/hub/data/whisper_processor.h"

#include <ATen/ATen.h>

#include <cmath>
#include <numbers>
#include <numeric>

#include "torchsmash/base/fail.h"
#include "torchsmash/weights/format/matrix.h"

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

/// Resamples by sinc interpolation with a Hann window, as a polyphase filter.
at::Tensor resample(const at::Tensor& sound, int64_t from, int64_t to) {
  constexpr double kZeroCrossings = 32;
  const double ratio = static_cast<double>(from) / static_cast<double>(to);
  const double cutoff = 0.97 / std::max(1.0, ratio);
  const auto reach = static_cast<int64_t>(kZeroCrossings / cutoff) + 1;
  const int64_t taps = 2 * reach + 1;
  const int64_t length = (sound.size(1) * to - 1) / from + 1;
  const int64_t phases = std::min(length, to / std::gcd(from, to));
  const at::Tensor fractions = (at::arange(phases) * from % to).to(at::kFloat) / to;
  const at::Tensor distances = ((at::arange(-reach, reach + 1) - fractions.unsqueeze(1)) * cutoff)
                                   .clamp(-kZeroCrossings, kZeroCrossings);
  const at::Tensor weights = cutoff * distances.sinc() *
                             (distances * (std::numbers::pi / 2 / kZeroCrossings)).cos().square();
  const at::Tensor padded = at::constant_pad_nd(sound, {reach, reach}).contiguous();
  at::Tensor result = at::empty({sound.size(0), length}, at::kFloat);
  for (int64_t sample = 0; sample < sound.size(0); ++sample) {
    for_rows(length, taps,
             [x = row_of<float>(padded, sample), y = row_of<float>(result, sample),
              filters = weights.data_ptr<float>(), taps, phases, from, to](int64_t i, int64_t end) {
               for (; i < end; ++i) {
                 const float* const filter = filters + i % phases * taps;
                 y[i] = std::transform_reduce(filter, filter + taps, x + i * from / to, 0.0F);
               }
             });
  }
  return result;
}

void check_rate(int64_t rate) {
  if (rate < 1000 || rate > 1'000'000)
    fail("sound needs a rate from 1 kHz to 1 MHz, not {} Hz", rate);
}

}  // namespace

WhisperProcessor::WhisperProcessor(const Settings& settings)
    : rate_(settings.size("sampling_rate", 16000, 192000)),
      seconds_(settings.size("chunk_length", 30, 600)),
      fft_size_(settings.size("n_fft", 400, std::min<int64_t>(rate_, 16384))),
      hop_(settings.size("hop_length", 160, fft_size_)),
      filters_(mel_filters(settings.size("feature_size", 80, 1024), fft_size_, rate_)) {
  if (rate_ < 1000) settings.refuse("sampling_rate", "at least 1000");
  constexpr int64_t kMaxValues = int64_t{1} << 27U;  // Whisper's own frames hold 1.2 million.
  const int64_t frames = seconds_ * rate_ / hop_;
  if (frames < 2 || frames * std::max(fft_size_, filters_.size(0)) > kMaxValues)
    settings.refuse(
        "hop_length",
        fmt::format("one that gives 2 frames or more, with at most {} values in all", kMaxValues));
  for (const char* key : {"padding_value", "dither"}) settings.require(key, 0);
  settings.require("padding_side", "right");
}

std::vector<at::Tensor> WhisperProcessor::process(const std::vector<at::Tensor>& raw) const {
  const at::Tensor& sound = raw.at(0);
  if (!sound.is_floating_point() || sound.dim() != 2 || sound.numel() == 0) {
    fail("Whisper's processor takes float sound [samples, time], not {} of shape {}",
         c10::toString(sound.scalar_type()), sound.sizes().vec());
  }
  const int64_t rate = raw.size() > 1 ? raw[1].max().item<int64_t>() : rate_;
  if (raw.size() > 1 && raw[1].ne(rate).any().item<bool>())
    fail("the sound of a batch needs one rate");
  check_rate(rate);
  return {log_mel(resampled(sound.slice(1, 0, seconds_ * rate).to(at::kCPU, at::kFloat), rate))};
}

at::Tensor WhisperProcessor::resampled(const at::Tensor& sound, int64_t rate) const {
  check_rate(rate);
  return rate == rate_ || sound.numel() == 0 ? sound : resample(sound, rate, rate_);
}

at::Tensor WhisperProcessor::log_mel(const at::Tensor& sound) const {
  constexpr int64_t kFramesInCache = 250;
  const at::Tensor padded =
      at::constant_pad_nd(sound, {0, std::max<int64_t>(0, window_samples() - sound.size(1))});
  const at::Tensor frames = at::reflection_pad1d(padded, {fft_size_ / 2, fft_size_ / 2})
                                .unfold(1, fft_size_, hop_)
                                .slice(1, 0, -1);
  const at::Tensor taper = at::hann_window(fft_size_);
  std::vector<at::Tensor> parts = frames.split(kFramesInCache, 1);
  for (at::Tensor& part : parts) {
    const at::Tensor squares = at::view_as_real(at::fft_rfft(part * taper)).square();
    part = filters_.matmul((squares.select(3, 0) + squares.select(3, 1)).mT());
  }
  const at::Tensor logs = at::cat(parts, 2).clamp_min_(1e-10).log10_();
  return (at::maximum(logs, logs.amax({1, 2}, /*keepdim=*/true) - 8) + 4) / 4;
}

}  // namespace torchsmash::hub
