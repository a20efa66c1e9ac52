#include "torchsmash/cli/inputs.h"

#include <c10/util/ScopeExit.h>

#include <charconv>
#include <chrono>
#include <future>
#include <iostream>
#include <sstream>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/base/text.h"
#include "torchsmash/device/cuda_backend.h"
#include "torchsmash/hub/data/sources.h"
#include "torchsmash/hub/download/repository.h"
#include "torchsmash/io/model_file.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/report/summary.h"
#include "torchsmash/torchscript/torch_archive.h"

namespace torchsmash::cli {
namespace {

namespace fs = std::filesystem;

/// Without `--processor`, the options use the processor that was saved with the model.
hub::DataOptions options_of(const DataArguments& arguments, const Opened& opened,
                            const Common& common) {
  return {.batch_size = arguments.batch_size.value_or(opened.model.backend().fitting_batch({}, 1)),
          .max_samples = arguments.max_samples,
          .processor = arguments.processor
                           ? hub::load_processor(*arguments.processor, common.progress)
                           : hub::processor_of(opened.model),
          .input_names = opened.model.input_names(),
          .progress = common.progress};
}

at::ScalarType type_named(const std::string& text) {
  const std::string name = normalized(text);
  if (name == "f32" || name == "fp32" || name == "float32") return at::kFloat;
  if (name == "f16" || name == "fp16" || name == "float16") return at::kHalf;
  if (name == "bf16" || name == "bfloat16") return at::kBFloat16;
  fail("--dtype must be f32, f16 or bf16, not {:?}", text);
}

hub::LoadOptions with_common(hub::LoadOptions options, const Common& common) {
  options.device = chosen_device(common);
  if (common.dtype) options.dtype = type_named(*common.dtype);
  options.kv_bits = common.kv_bits;
  options.progress = common.progress;
  return options;
}

DataModule read_speech(const DataArguments& arguments, const hub::SpeechModel& model,
                       const Common& common, std::optional<int64_t> default_max) {
  if (arguments.processor || arguments.batch_size.value_or(1) != 1)
    fail("a speech model has its own processor, and takes one window at a time");
  DataModule data = hub::load_speech_data(
      model, arguments.path.value_or(""),
      {.max_samples = arguments.max_samples ? arguments.max_samples : default_max,
       .for_calibration = default_max.has_value(),
       .progress = common.progress});
  if (data.protocol().contains("labels") && !data.batch(0).labels.defined())
    warn({"labels.csv is not used, as a recording is longer than a window of 30 s"});
  return data;
}

DataModule read_program_text(const DataArguments& arguments, const Opened& opened,
                             const Common& common, std::optional<int64_t> default_max) {
  constexpr int64_t kUsualLength = 128;
  hub::DataOptions options = options_of(arguments, opened, common);
  options.text = {
      arguments.context.value_or(std::min(kUsualLength, hub::max_text_length(opened.model))),
      arguments.max_tokens};
  if (!options.max_samples && !arguments.max_tokens) options.max_samples = default_max;
  return hub::load_text_for(opened.model, arguments.path.value_or(""), options);
}

}  // namespace

at::Device chosen_device(const Common& common) {
  const std::string name = normalized(common.device);
  if (name == "cpu") return at::kCPU;
  auto index = static_cast<c10::DeviceIndex>(common.local_rank);
  const char* const end = name.data() + name.size();
  if (name != "cuda" &&
      (!name.starts_with("cuda:") ||
       std::from_chars(name.data() + 5, end, index) != std::from_chars_result{end} || index < 0))
    fail("--device must be cpu, cuda or cuda:N, not {:?}", common.device);
  const at::Device device(at::kCUDA, index);
  check_device(device);
  return device;
}

Processes join_processes(const Common& common) {
  const at::Device device = chosen_device(common);
  // The Gloo in LibTorch 2.10 reports its connections on the stream that holds our results.
  std::stringbuf discarded;
  const auto restore =
      c10::make_scope_exit([output = std::cout.rdbuf(&discarded)] { std::cout.rdbuf(output); });
  // A process that failed before it joined would leave the others silent for minutes.
  std::promise<void> ended;
  const auto notice = std::async(std::launch::async, [end = ended.get_future()] {
    constexpr std::chrono::seconds kPatience(10);
    if (end.wait_for(kPatience) == std::future_status::timeout)
      std::cerr << "Waiting for the other processes\n";
  });
  const auto end_notice = c10::make_scope_exit([&] {
    ended.set_value();
    notice.wait();
  });
  return Processes::from_environment(device);
}

hub::LanguageModel open_language_model(const std::string& source, const Common& common,
                                       hub::LoadOptions options) {
  return hub::load_language_model(source, with_common(std::move(options), common));
}

hub::SpeechModel open_speech_model(const std::string& source, const Common& common,
                                   hub::LoadOptions options) {
  return hub::load_speech_model(source, with_common(std::move(options), common));
}

std::string file_for(const std::string& source, const Common& common) {
  return common.exported.contains(source) ? common.exported.at(source) : source;
}

std::optional<Model> open_program(const std::string& source, const std::string& method,
                                  const Common& common) {
  std::optional<Model> model =
      torchsmash::open_program(file_for(source, common), method, chosen_device(common));
  if (model) model->set_name(source);
  if (model && common.dtype)
    fail("--dtype is for language and speech models; a .pt2 or TorchScript file keeps its types");
  if (model && common.kv_bits)
    fail("--kv-bits is for language and speech models, not for a .pt2 or TorchScript file");
  return model;
}

bool is_pt2_file(const std::string& source) {
  return hub::is_file(source) && code_in(source) == CodeKind::kProgram;
}

bool is_language_model_file(const std::string& path) {
  return !code_in(path) && ModelFile(open_tensors(path)).attachments().contains("config.json");
}

Opened open_model(const std::string& source, const std::string& method, const Common& common) {
  if (std::optional<Model> program = open_program(source, method, common)) return {*program};
  if (!method.empty())
    fail("--method is for a .pt2 or TorchScript file, which '{}' is not", source);
  if (hub::is_speech_model(source, common.progress)) {
    const hub::SpeechModel model = open_speech_model(source, common);
    return {.model = model, .speech_model = model};
  }
  const hub::LanguageModel model = open_language_model(source, common);
  return {model, model};
}

void check_output(const std::string& output, Written kind, const std::string& model,
                  std::vector<fs::path> inputs, const Common& common) {
  inputs.emplace_back(model);
  std::error_code absent;
  const bool is_folder = fs::is_directory(model, absent);
  if (is_folder) {
    const auto files = hub::open_repository(model, {});
    std::ranges::copy(hub::weight_files(*files, model), std::back_inserter(inputs));
    // Even where it does not exist yet, this file would hide the shards.
    inputs.push_back(fs::path(model) / "model.safetensors");
  }
  const fs::path folder = is_folder ? fs::path(model) : fs::path(model).parent_path();
  for (const char* name : {"config.json", "generation_config.json", "tokenizer.json",
                           "model.safetensors.index.json"}) {
    inputs.push_back(folder / name);
  }
  for (const fs::path& input : inputs) refuse_to_replace(input, output);
  refuse_other_file(output, kind, common.force);
  const OutputFile trial(output);
}

void check_reports(const std::vector<std::string>& reports, const std::vector<std::string>& models,
                   const std::vector<fs::path>& inputs, const Common& common) {
  for (const std::string& report : reports) {
    report_format(report);
    for (const std::string& model : models)
      check_output(report, Written::kReport, model, inputs, common);
  }
}

std::vector<fs::path> files_of(const DataArguments& arguments) {
  const fs::path data = arguments.path.value_or("");
  const fs::path processor = arguments.processor.value_or("");
  return {data,
          data / "labels.csv",
          processor,
          processor / "preprocessor_config.json",
          processor / "processor_config.json",
          processor / "config.json"};
}

std::optional<DataModule> read_samples(const DataArguments& arguments, const Opened& opened,
                                       const Common& common, std::optional<int64_t> default_max) {
  const bool are_tensors = arguments.path && hub::is_tensor_file(*arguments.path);
  if (arguments.processor && (are_tensors || opened.language_model))
    fail("--processor is for images and sound");
  if (opened.language_model && !are_tensors) {
    if (arguments.max_samples) fail("--max-samples is not for text; use --max-tokens");
    return std::nullopt;
  }
  if (!arguments.path)
    fail(
        "the model needs --data: a safetensors file of inputs, a folder of images or sound, or a "
        "dataset's name");
  const auto scored = [&](const DataModule& data) {
    return arguments.ignored_label ? data.ignoring_label(*arguments.ignored_label) : data;
  };
  std::error_code absent;
  if (!are_tensors && !opened.speech_model && !fs::is_directory(*arguments.path, absent) &&
      opened.model.attachments().contains("tokenizer.json"))
    return scored(read_program_text(arguments, opened, common, default_max));
  if (arguments.context || arguments.max_tokens)
    fail("a number of tokens is for text, not for tensors, images or sound");
  if (opened.speech_model && !are_tensors)
    return read_speech(arguments, *opened.speech_model, common, default_max);
  hub::DataOptions options = options_of(arguments, opened, common);
  if (!are_tensors && !options.max_samples) options.max_samples = default_max;
  const DataModule data = hub::load_data(*arguments.path, options);
  if (!data.protocol().value("processor", true))
    warn(
        {"the model carries no processor, so samples are only scaled to 1; --processor names one"});
  return scored(data);
}

DataModule read_text(const DataArguments& arguments, const hub::LanguageModel& model,
                     const Common& common) {
  const int64_t context =
      arguments.context.value_or(std::min(TextOptions().context, model.network().context_length()));
  return hub::load_data(*arguments.path, {.tokenizer = model.tokenizer(),
                                          .text = {context, arguments.max_tokens},
                                          .progress = common.progress});
}

DataModule sample_text(const DataArguments& arguments, const hub::LanguageModel& model,
                       hub::SampleOptions defaults) {
  std::cerr << "No --data: using text sampled from " << model.name() << '\n';
  const int64_t tokens = arguments.max_tokens.value_or(defaults.sequences * defaults.length);
  defaults.length = std::min(
      {arguments.context.value_or(defaults.length), tokens, model.network().context_length()});
  defaults.sequences = tokens / defaults.length;
  return hub::sample_text(model, defaults);
}

}  // namespace torchsmash::cli
