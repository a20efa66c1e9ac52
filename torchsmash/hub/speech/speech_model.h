#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/data/data_module.h"
#include "torchsmash/hub/models/load_options.h"
#include "torchsmash/model/model.h"

namespace torchsmash::hub {

class SpeechNetwork;

/// Whisper with its tokenizer and processor, which saving it as a `Model` also stores. `forward`
/// takes log-mel features and the decoder's token ids, and returns logits.
class SpeechModel : public Model {
 public:
  /// It is for the library's internal use.
  SpeechNetwork& network() const;

 private:
  friend SpeechModel load_speech_model(const std::string&, const LoadOptions&);
  explicit SpeechModel(const std::shared_ptr<SpeechNetwork>& network);
};

/// Loads Whisper from any of the sources that `load_language_model` takes.
SpeechModel load_speech_model(const std::string& source, const LoadOptions& options = {});

/// Returns whether the `config.json` of such a source is Whisper's.
bool is_speech_model(const std::string& source, const ProgressCallback& progress = {});

struct Recording {
  at::Tensor samples;    ///< Floats [time] from -1 to 1.
  int64_t rate = 16000;  ///< In Hz.
};

/// Reads a file in a format of libsndfile, such as WAV or FLAC, and averages its channels.
Recording read_recording(const std::filesystem::path& path);

struct TranscribeOptions {
  std::string language = {};  ///< A code such as "de". Without one, it is detected.
  int64_t beams = 1;          ///< One is greedy decoding.
  bool timestamps = false;
  int64_t batch_size = 8;  ///< The most windows that are decoded together.
  ProgressCallback progress = {};
};

struct Transcript {
  struct Segment {
    double start = 0;  ///< These two are in seconds.
    double end = 0;
    std::string text;
  };

  std::string text;
  std::string language;           ///< That of its first speech; empty if it has none.
  std::vector<Segment> segments;  ///< Only with `timestamps`.
};

std::vector<Transcript> transcribe(const SpeechModel& model,
                                   const std::vector<Recording>& recordings,
                                   const TranscribeOptions& options = {});

struct SpeechDataOptions {
  std::optional<int64_t> max_samples = {};  ///< The most windows, evenly spaced.
  /// Of a folder with splits, this takes the validation or training set instead of the test set.
  bool for_calibration = false;
  ProgressCallback progress = {};
};

/// Reads a folder of sound into the batches that `Transcriber` describes, one for each 30 s window.
/// `model` transcribes them all now. The labels are those of `labels.csv`, unless a recording is
/// longer than a window.
DataModule load_speech_data(const SpeechModel& model, const std::filesystem::path& folder,
                            const SpeechDataOptions& options = {});

}  // namespace torchsmash::hub
