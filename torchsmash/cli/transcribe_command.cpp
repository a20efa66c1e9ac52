#include <iostream>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/stopwatch.h"
#include "torchsmash/base/text.h"
#include "torchsmash/cli/inputs.h"
#include "torchsmash/cli/progress_bar.h"

namespace torchsmash::cli {
namespace {

std::string clock_time(double seconds) {
  const auto hundredths = std::llround(100 * seconds);
  return fmt::format("{}:{:02}:{:02}.{:02}", hundredths / 360000, hundredths / 6000 % 60,
                     hundredths / 100 % 60, hundredths % 100);
}

/// Transcribes a few files at a time, so that short ones share a batch and results come early.
class FileQueue {
 public:
  FileQueue(const TranscribeArguments& arguments, const Common& common)
      : arguments_(arguments),
        common_(common),
        model_(open_speech_model(arguments.model, common)),
        options_{.language = arguments.language,
                 .beams = arguments.beams,
                 .timestamps = arguments.timestamps,
                 .progress = common.progress} {
    hub::transcribe(model_, {}, options_);  // It checks the options.
  }

  void add(const std::string& file, hub::Recording recording) {
    constexpr double kMaxSeconds = 1800;
    waiting_seconds_ +=
        static_cast<double>(recording.samples.numel()) / static_cast<double>(recording.rate);
    files_.push_back(file);
    recordings_.push_back(std::move(recording));
    if (std::ssize(files_) == options_.batch_size || waiting_seconds_ > kMaxSeconds) flush();
  }

  void finish() {
    flush();
    if (common_.json)
      print({{"transcripts", results_},
             {"seconds_of_sound", sound_seconds_},
             {"seconds_transcribing", watch_.seconds()}});
  }

 private:
  void flush() {
    if (files_.empty()) return;
    const std::vector<hub::Transcript> transcripts = hub::transcribe(model_, recordings_, options_);
    interrupt_progress_bar();
    for (size_t i = 0; i < files_.size(); ++i) {
      common_.json ? keep(files_[i], transcripts[i]) : show(files_[i], transcripts[i]);
      if (transcripts[i].text.empty())
        warn({fmt::format("'{}' is silent, or has no speech", files_[i])});
    }
    sound_seconds_ += std::exchange(waiting_seconds_, 0);
    files_.clear();
    recordings_.clear();
  }

  void keep(const std::string& file, const hub::Transcript& transcript) {
    nlohmann::json& result = results_.emplace_back(nlohmann::json{
        {"file", file}, {"language", transcript.language}, {"text", transcript.text}});
    if (options_.timestamps) result["segments"] = nlohmann::json::array();
    for (const auto& [start, end, text] : transcript.segments)
      result["segments"].push_back({{"start", start}, {"end", end}, {"text", text}});
  }

  void show(const std::string& file, const hub::Transcript& transcript) const {
    const std::string label = arguments_.files.size() > 1 ? file + ": " : "";
    if (transcript.segments.empty()) std::cout << label << transcript.text << '\n';
    for (const auto& [start, end, text] : transcript.segments)
      std::cout << fmt::format("{}[{} - {}] {}\n", label, clock_time(start), clock_time(end), text);
    std::cout << std::flush;
  }

  const TranscribeArguments& arguments_;
  const Common& common_;
  hub::SpeechModel model_;
  hub::TranscribeOptions options_;
  Stopwatch watch_;
  std::vector<std::string> files_;
  std::vector<hub::Recording> recordings_;
  double waiting_seconds_ = 0;
  double sound_seconds_ = 0;
  nlohmann::json results_ = nlohmann::json::array();
};

}  // namespace

// A file that cannot be read does not cost the others their transcripts.
void run_transcribe(const TranscribeArguments& arguments, const Common& common) {
  FileQueue queue(arguments, common);
  std::vector<std::string> failures;
  for (const std::string& file : arguments.files) {
    std::optional<hub::Recording> recording;
    try {
      recording = hub::read_recording(file);
    } catch (const Error& error) {
      failures.emplace_back(error.what());
    }
    if (recording) queue.add(file, *std::move(recording));
  }
  if (failures.size() < arguments.files.size()) queue.finish();
  if (!failures.empty()) fail("{}", fmt::join(failures, "; "));
}

}  // namespace torchsmash::cli
