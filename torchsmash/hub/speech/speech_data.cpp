// A folder of sound as data for a speech model, whose decoder needs tokens beside the features.
#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/data/sources.h"
#include "torchsmash/hub/speech/speech_model.h"
#include "torchsmash/hub/speech/speech_network.h"
#include "torchsmash/model/scoped_float32.h"

namespace torchsmash::hub {
namespace {

struct SoundWindow {
  at::Tensor sound;  ///< [1, time], at the processor's rate.
  std::string label;
  at::Tensor ids = {};
};

template <typename Item>
std::vector<Item> evenly_spaced(std::vector<Item> all, int64_t most) {
  if (std::ssize(all) <= most) return all;
  std::vector<Item> some(most);
  for (int64_t i = 0; i < most; ++i) some[i] = all[i * std::ssize(all) / most];
  return some;
}

void add_transcripts(SpeechNetwork& network, std::vector<SoundWindow>& windows,
                     const ProgressCallback& progress) {
  const auto batch_size = static_cast<size_t>(TranscribeOptions().batch_size);
  for (size_t first = 0; first < windows.size(); first += batch_size) {
    const std::span some =
        std::span(windows).subspan(first, std::min(batch_size, windows.size() - first));
    std::vector<at::Tensor> features;
    for (const SoundWindow& window : some)
      features.push_back(network.processor->log_mel(window.sound));
    std::vector<DecodedWindow> decoded =
        decode_windows(network, network.tokens, at::cat(features),
                       std::vector<std::optional<int64_t>>(some.size()), 1,
                       /*with_timestamps=*/false);
    for (size_t i = 0; i < some.size(); ++i) {
      if (!decoded[i].is_speechless)
        std::ranges::copy(decoded[i].tokens, std::back_inserter(decoded[i].prompt));
      some[i].ids = at::tensor(decoded[i].prompt).unsqueeze(0);
    }
    if (progress)
      progress({"Transcribing", static_cast<int64_t>(first + some.size()), std::ssize(windows)});
  }
}

}  // namespace

DataModule load_speech_data(const SpeechModel& model, const std::filesystem::path& folder,
                            const SpeechDataOptions& options) {
  const int64_t most = options.max_samples.value_or(INT64_MAX);
  if (most < 1) fail("max_samples must be at least 1, not {}", most);
  const std::shared_ptr<const WhisperProcessor> processor = model.network().processor;
  const std::vector<SoundFile> files =
      evenly_spaced(list_sounds(folder, options.for_calibration), most);
  std::vector<SoundWindow> all;
  bool has_labels = files[0].label.has_value();
  for (const SoundFile& file : files) {
    const Recording recording = read_recording(file.path);
    const at::Tensor sound = processor->resampled(recording.samples.unsqueeze(0), recording.rate);
    const std::vector<at::Tensor> parts = sound.split(processor->window_samples(), 1);
    has_labels = has_labels && parts.size() == 1;
    for (const at::Tensor& part : evenly_spaced(parts, (most - 1) / std::ssize(files) + 1))
      all.push_back({part.clone(), file.label.value_or("")});
  }

  std::erase_if(all, [](const SoundWindow& window) { return is_silent(window.sound); });
  if (all.empty()) fail("'{}' has only silence", folder.string());
  const auto windows =
      std::make_shared<std::vector<SoundWindow>>(evenly_spaced(std::move(all), most));
  const ScopedFloat32 as_float32(model, model.example_inputs());
  add_transcripts(model.network(), *windows, options.progress);
  const auto read = [=](int64_t index) {
    const SoundWindow& window = (*windows)[index];
    const std::vector<uint8_t> bytes(window.label.begin(), window.label.end());
    return Batch{{processor->log_mel(window.sound), window.ids},
                 has_labels ? at::tensor(bytes).unsqueeze(0) : at::Tensor()};
  };
  nlohmann::json protocol = {
      {"data", folder.string()}, {"samples", windows->size()}, {"transcribed_by", model.name()}};
  if (files[0].label)
    protocol["labels"] =
        has_labels ? "labels.csv" : "unused, as a recording is longer than a window";
  return DataModule::from_callback(std::ssize(*windows), read, std::move(protocol));
}

}  // namespace torchsmash::hub
