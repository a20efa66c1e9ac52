// Opens the models and data that the commands' arguments name, and checks their outputs.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "torchsmash/cli/commands.h"
#include "torchsmash/hub.h"

namespace torchsmash::cli {

struct Opened {
  Model model;
  std::optional<hub::LanguageModel> language_model;
  std::optional<hub::SpeechModel> speech_model = {};
};

/// Returns the device that `--device` names, and throws if it is not available.
at::Device chosen_device(const Common& common);

/// Joins the process group that torchrun's environment variables describe. A command does this
/// first, so that the other processes notice if it fails. Only rank 0 prints and writes results.
Processes join_processes(const Common& common);

/// Loads a language model on `--device`, in the type of `--dtype` if that is given.
hub::LanguageModel open_language_model(const std::string& source, const Common& common,
                                       hub::LoadOptions options = {});

hub::SpeechModel open_speech_model(const std::string& source, const Common& common,
                                   hub::LoadOptions options = {});

/// Returns the program that `source` was exported to, or else `source`.
std::string file_for(const std::string& source, const Common& common);

/// Loads a file that holds a model's code onto `--device`. Returns nothing for any other source.
std::optional<Model> open_program(const std::string& source, const std::string& method,
                                  const Common& common);

bool is_pt2_file(const std::string& source);

/// Returns whether the file is a language model that `smash` wrote.
bool is_language_model_file(const std::string& path);

/// Opens a `.pt2` program, TorchScript, or a language or speech model. Those two are in float32 by
/// default.
Opened open_model(const std::string& source, const std::string& method, const Common& common);

/// The kinds of file that a command writes.
enum class Written { kSmashedModel, kExport, kStatistics, kPlan, kReport };

/// Throws if the file at `path` is read-only, or is not an earlier output of the same kind. With
/// `force`, it makes the file writable instead.
void refuse_other_file(const std::filesystem::path& path, Written kind, bool force);

/// Checks, before any long work, that `output` can be written. It must replace no file of the
/// model, none of `inputs`, and no file other than an earlier output of the same kind.
void check_output(const std::string& output, Written kind, const std::string& model,
                  std::vector<std::filesystem::path> inputs, const Common& common);

/// Applies `check_output` to each report, and checks that its format is known.
void check_reports(const std::vector<std::string>& reports, const std::vector<std::string>& models,
                   const std::vector<std::filesystem::path>& inputs, const Common& common);

/// Returns the paths from which the data may be read.
std::vector<std::filesystem::path> files_of(const DataArguments& arguments);

/// By default, calibration takes this many samples from a folder or a dataset.
inline constexpr int64_t kCalibrationSamples = 256;

/// A speech model takes this many windows, each of which has 1,500 positions.
inline constexpr int64_t kCalibrationWindows = 32;

/// Reads tensors, images, audio or a program's text. Returns nothing if a language model is to read
/// or sample text. `default_max` is for calibration, and limits all but tensors when
/// `--max-samples` is not given.
std::optional<DataModule> read_samples(const DataArguments& arguments, const Opened& opened,
                                       const Common& common,
                                       std::optional<int64_t> default_max = {});

/// Reads the text from its start, and splits it into context windows.
DataModule read_text(const DataArguments& arguments, const hub::LanguageModel& model,
                     const Common& common);

/// Samples whole windows of text from the model. `defaults` supplies the sizes that were not given.
DataModule sample_text(const DataArguments& arguments, const hub::LanguageModel& model,
                       hub::SampleOptions defaults);

}  // namespace torchsmash::cli
