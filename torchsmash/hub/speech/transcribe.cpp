// Cuts recordings into Whisper's windows, and puts their transcripts together.
#include <ATen/ATen.h>

#include <deque>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/speech/speech_model.h"
#include "torchsmash/hub/speech/speech_network.h"

namespace torchsmash::hub {
namespace {

/// A timestamp counts in steps of this many frames.
constexpr int64_t kFramesPerTimestamp = 2;

struct TimedTokens {
  int64_t start = 0;  ///< These two are frames.
  int64_t end = 0;
  std::vector<int64_t> tokens;
};

/// A stretch of sound that is decoded from its start. Each window begins where the last whole
/// segment of the one before it ended.
struct Stretch {
  size_t recording = 0;
  at::Tensor sound;
  at::Tensor features = {};  ///< Defined while it is being decoded.
  int64_t frame = 0;         ///< Where its next window starts.
  std::optional<int64_t> language = {};
  std::vector<TimedTokens> segments = {};
};

/// Adds a window's segments, which end where two timestamps meet. Returns the frames that they
/// cover.
int64_t add_segments(const std::vector<int64_t>& tokens, int64_t first_timestamp, int64_t frames,
                     Stretch& stretch) {
  const auto is_time = [&](int64_t token) { return token >= first_timestamp; };
  const auto frame_of = [&](int64_t token) {
    return std::clamp<int64_t>((token - first_timestamp) * kFramesPerTimestamp, 0, frames);
  };
  int64_t covered = 0;
  for (auto first = tokens.begin(); first != tokens.end();) {
    const auto pair = std::adjacent_find(
        first, tokens.end(), [&](int64_t a, int64_t b) { return is_time(a) && is_time(b); });
    const bool is_last = pair == tokens.end();
    const bool is_closed = !is_last || (is_time(tokens.back()) && tokens.end() - first > 1);
    // The window has cut this segment off, so the next one starts with it.
    if (!is_closed && covered > 0) return covered;
    const auto end = is_last ? pair : pair + 1;
    covered = is_closed ? frame_of(end[-1]) : frames;
    stretch.segments.push_back(
        {stretch.frame + frame_of(*first), stretch.frame + covered, {first, end}});
    first = end;
  }
  return frames;
}

/// Appends the tokens of a chunk that overlaps the last one, and returns where they start. It cuts
/// both in the middle of the alignment that has the largest share of equal tokens, as transformers'
/// pipeline does. But where few tokens agree, that is chance, and a cut would lose words.
int64_t join_overlapping(std::vector<int64_t>& all, int64_t last_start,
                         const std::vector<int64_t>& next) {
  constexpr double kBonusForLength = 1e-4;
  const std::span<const int64_t> last = std::span(all).subspan(last_start);
  int64_t last_cut = std::ssize(last);
  int64_t next_cut = 0;
  double best = 0;
  for (int64_t overlap = 1; overlap < std::ssize(last) + std::ssize(next); ++overlap) {
    const int64_t shift = std::ssize(last) - overlap;  // Where `next` would start in `last`.
    const int64_t first = std::max<int64_t>(0, -shift);
    const int64_t end = std::min(std::ssize(next), overlap);
    int64_t matches = 0;
    for (int64_t i = first; i < end; ++i) matches += next[i] == last[i + shift] ? 1 : 0;
    const auto length = static_cast<double>(overlap);
    const double score = static_cast<double>(matches) / length + kBonusForLength * length;
    if (matches < 2 || 3 * matches < end - first || score <= best) continue;
    best = score;
    next_cut = (first + end) / 2;
    last_cut = next_cut + shift;
  }
  all.resize(last_start + last_cut);
  all.insert(all.end(), next.begin() + next_cut, next.end());
  return last_start + last_cut;
}

class Transcription {
 public:
  Transcription(SpeechNetwork& network, const TranscribeOptions& options)
      : network_(network),
        processor_(*network.processor),
        options_(options),
        language_(options.language.empty() ? std::nullopt
                                           : network.tokens.language_token(options.language)) {}

  /// Without timestamps, a long recording becomes chunks that overlap by a third, and that can be
  /// decoded together.
  void add(size_t index, const Recording& recording) {
    const at::Tensor& samples = recording.samples;
    if (!samples.defined() || !samples.is_floating_point() || samples.dim() != 1 ||
        !samples.isfinite().all().item<bool>())
      fail("a recording must be finite floats of shape [time]");
    const at::Tensor sound =
        processor_.resampled(samples.to(at::kCPU, at::kFloat).unsqueeze(0), recording.rate);
    const int64_t length = options_.timestamps ? sound.size(1) : processor_.window_samples();
    for (int64_t first = 0, end = 0; end < sound.size(1); first += 2 * length / 3) {
      end = first + length;
      stretches_.push_back(
          {.recording = index, .sound = sound.slice(1, first, end), .language = language_});
      all_frames_ += frames_of(stretches_.back());
    }
  }

  void run() {
    std::vector<Stretch*> batch;
    for (auto waiting = stretches_.begin(); waiting != stretches_.end() || !batch.empty();) {
      for (; waiting != stretches_.end() && std::ssize(batch) < options_.batch_size; ++waiting)
        batch.push_back(&*waiting);
      drop_ended(batch);
      if (!batch.empty()) decode(batch);
      drop_ended(batch);
      if (options_.progress) options_.progress({"Transcribing", done_frames_, all_frames_});
    }
  }

  Transcript transcript_of(size_t recording) const {
    const double seconds =
        static_cast<double>(processor_.frame_samples()) / static_cast<double>(processor_.rate());
    Transcript transcript;
    std::vector<int64_t> all;
    int64_t last_start = 0;
    for (const Stretch& stretch :
         std::ranges::equal_range(stretches_, recording, {}, &Stretch::recording)) {
      std::vector<int64_t> own;
      for (const auto& [start, end, tokens] : stretch.segments) {
        std::ranges::copy_if(tokens, std::back_inserter(own),
                             [&](int64_t token) { return token < network_.tokens.end; });
        if (std::string text = network_.text_of(tokens); options_.timestamps && !text.empty())
          transcript.segments.push_back({seconds * static_cast<double>(start),
                                         seconds * static_cast<double>(end), std::move(text)});
      }
      if (all.empty() && !own.empty())
        transcript.language = network_.tokens.language_code(stretch.language);
      const bool shares_sound =
          !is_silent(stretch.sound.slice(1, 0, processor_.window_samples() / 3));
      last_start = join_overlapping(all, shares_sound ? last_start : std::ssize(all), own);
    }
    transcript.text = network_.text_of(all);
    return transcript;
  }

 private:
  int64_t frames_of(const Stretch& stretch) const {
    return stretch.sound.size(1) / processor_.frame_samples();
  }
  int64_t window_frames(const Stretch& stretch) const {
    return std::min(network_.frames(), frames_of(stretch) - stretch.frame);
  }

  void skip(Stretch& stretch, int64_t frames) {
    stretch.frame += frames;
    done_frames_ += frames;
  }

  /// It also skips silent windows.
  void drop_ended(std::vector<Stretch*>& batch) {
    std::erase_if(batch, [&](Stretch* stretch) {
      for (; window_frames(*stretch) > 0; skip(*stretch, window_frames(*stretch))) {
        const int64_t first = stretch->frame * processor_.frame_samples();
        if (!is_silent(stretch->sound.slice(1, first, first + processor_.window_samples())))
          return false;
      }
      stretch->features.reset();
      return true;
    });
  }

  void decode(const std::vector<Stretch*>& batch) {
    std::vector<at::Tensor> features;
    std::vector<std::optional<int64_t>> languages;
    for (Stretch* stretch : batch) {
      if (!stretch->features.defined()) stretch->features = processor_.log_mel(stretch->sound);
      const at::Tensor part =
          stretch->features.slice(2, stretch->frame, stretch->frame + network_.frames());
      features.push_back(at::constant_pad_nd(part, {0, network_.frames() - part.size(2)}));
      languages.push_back(stretch->language);
    }
    const std::vector<DecodedWindow> windows =
        decode_windows(network_, network_.tokens, at::cat(features), languages, options_.beams,
                       options_.timestamps);
    for (size_t i = 0; i < batch.size(); ++i) {
      Stretch& stretch = *batch[i];
      const int64_t frames = window_frames(stretch);
      if (!windows[i].is_speechless) stretch.language = windows[i].language;
      skip(stretch, windows[i].is_speechless
                        ? frames
                        : add_segments(windows[i].tokens, network_.tokens.first_timestamp(), frames,
                                       stretch));
    }
  }

  SpeechNetwork& network_;
  const WhisperProcessor& processor_;
  const TranscribeOptions& options_;
  std::optional<int64_t> language_;
  std::deque<Stretch> stretches_;
  int64_t all_frames_ = 0;
  int64_t done_frames_ = 0;
};

}  // namespace

std::vector<Transcript> transcribe(const SpeechModel& model,
                                   const std::vector<Recording>& recordings,
                                   const TranscribeOptions& options) {
  constexpr int64_t kMaxBeams = 64;
  if (options.beams < 1 || options.beams > kMaxBeams)
    fail("a search takes 1 to {} beams, not {}", kMaxBeams, options.beams);
  if (options.batch_size < 1) fail("the batch size must be at least 1, not {}", options.batch_size);
  Transcription transcription(model.network(), options);
  for (size_t i = 0; i < recordings.size(); ++i) transcription.add(i, recordings[i]);
  transcription.run();
  std::vector<Transcript> transcripts(recordings.size());
  for (size_t i = 0; i < recordings.size(); ++i) transcripts[i] = transcription.transcript_of(i);
  return transcripts;
}

}  // namespace torchsmash::hub
