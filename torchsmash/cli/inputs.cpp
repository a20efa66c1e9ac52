#include "torchsmash/cli/inputs.h"

#include <iostream>

#include "torchsmash/fail.h"
#include "torchsmash/hub/repository.h"
#include "torchsmash/io/files.h"
#include "torchsmash/io/torch_archive.h"

namespace torchsmash::cli {
namespace {

namespace fs = std::filesystem;

/// A safetensors header is JSON after its length, whose last bytes are zero. Text has no two such.
bool is_tensor_file(const std::string& path) {
  std::error_code absent;
  return fs::is_regular_file(path, absent) &&
         InputFile(path).start(9).ends_with(std::string_view("\0\0{", 3));
}

}  // namespace

Opened open_model(const std::string& source, const std::string& method, const Common& common) {
  if (is_torchscript(source)) return {Model::from_torchscript(source, method)};
  if (!method.empty()) fail("--method is for TorchScript, which '{}' is not", source);
  const hub::LanguageModel model = hub::load_language_model(source, {.progress = common.progress});
  return {model, model};
}

void check_output(const std::string& output, const std::string& model,
                  std::vector<fs::path> inputs) {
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
  const OutputFile trial(output);
}

std::optional<DataModule> read_tensors(const DataArguments& arguments, const Opened& opened) {
  if (opened.language_model && !(arguments.path && is_tensor_file(*arguments.path)))
    return std::nullopt;
  if (!arguments.path)
    fail(
        "TorchScript needs --data, a safetensors file of inputs; examples/export_torchscript.py "
        "makes one");
  if (arguments.context || arguments.max_tokens)
    fail("a number of tokens is for text, not for a file of tensors");
  return DataModule::from_safetensors(*arguments.path, opened.model.input_names(),
                                      arguments.batch_size);
}

DataModule read_text(const DataArguments& arguments, const hub::LanguageModel& model) {
  const int64_t context =
      arguments.context.value_or(std::min(TextOptions().context, model.network().context_length()));
  return DataModule::from_text_file(*arguments.path, *model.tokenizer(),
                                    {context, arguments.max_tokens});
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
