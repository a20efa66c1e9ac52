// The models and the data that commands are given.
#pragma once

#include <optional>
#include <string>

#include "torchsmash/cli/commands.h"
#include "torchsmash/cli/earlier_output.h"
#include "torchsmash/hub.h"

namespace torchsmash::cli {

struct Opened {
  Model model;
  std::optional<hub::LanguageModel> language_model;
};

/// That of `--device`. Throws unless it is there.
at::Device chosen_device(const Common& common);

/// Those that torchrun's variables describe. A command joins them before all else, so that they
/// notice if it fails. Only the first prints and writes results.
Processes join_processes(const Common& common);

/// On that device, and in the type of `--dtype` if it is given.
hub::LanguageModel open_language_model(const std::string& source, const Common& common,
                                       hub::LoadOptions options = {});

/// A file that holds a model's code, on that device. Nothing for any other source.
std::optional<Model> open_program(const std::string& source, const std::string& method,
                                  const Common& common);

/// Whether it is a language model that `smash` wrote.
bool is_language_model_file(const std::string& path);

/// TorchScript, or a language model, which is in float32 by default.
Opened open_model(const std::string& source, const std::string& method, const Common& common);

/// Finds out before the long work whether `output` could be written, and would replace no file
/// of the model, none of `inputs`, and nothing but an earlier output of its kind.
void check_output(const std::string& output, Written kind, const std::string& model,
                  std::vector<std::filesystem::path> inputs, const Common& common);

/// The same for reports, and that their formats are known.
void check_reports(const std::vector<std::string>& reports, const std::vector<std::string>& models,
                   const std::vector<std::filesystem::path>& inputs, const Common& common);

/// The paths that the data may be read from.
std::vector<std::filesystem::path> files_of(const DataArguments& arguments);

/// Of a folder or a dataset, calibration takes so many samples by default.
inline constexpr int64_t kCalibrationSamples = 256;

/// Tensors, images or sound. Nothing if a language model is to read or sample text.
std::optional<DataModule> read_samples(const DataArguments& arguments, const Opened& opened,
                                       const Common& common,
                                       std::optional<int64_t> usual_most = {});

/// The windows of the text, from its start.
DataModule read_text(const DataArguments& arguments, const hub::LanguageModel& model,
                     const Common& common);

/// Whole windows that the model writes itself. `defaults` has the sizes that were not given.
DataModule sample_text(const DataArguments& arguments, const hub::LanguageModel& model,
                       hub::SampleOptions defaults);

}  // namespace torchsmash::cli
