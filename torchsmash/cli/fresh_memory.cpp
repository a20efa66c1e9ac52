#include "torchsmash/cli/fresh_memory.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <iostream>

#include "torchsmash/base/fail.h"
#include "torchsmash/cli/inputs.h"
#include "torchsmash/cli/processes.h"
#include "torchsmash/evaluation/resident_memory.h"
#include "torchsmash/evaluation/running_mean.h"
#include "torchsmash/hub/speech/speech_network.h"
#include "torchsmash/io/safetensors.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/inference.h"

namespace torchsmash::cli {
namespace {

std::optional<int> kv_bits_of(const Model& model) {
  if (const auto* network = dynamic_cast<const hub::CausalLm*>(model.backend().autoregressive()))
    return network->kv_bits();
  if (const auto* network = dynamic_cast<const hub::SpeechNetwork*>(model.backend().transcriber()))
    return network->kv_bits();
  return std::nullopt;
}

}  // namespace

MetricResult FreshMemory::compute(const Model& model, const DataModule& data) {
  constexpr int kRuns = 5;  // The allocator keeps more in some runs than in others.
  const std::vector<at::Tensor> inputs = data.batch(0).inputs;
  Safetensors file;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined()) file.tensors[std::to_string(i)] = inputs[i].contiguous();
  }
  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / fmt::format("torchsmash-{}.safetensors", ::getpid());
  file.write(path);
  const auto remove = c10::make_scope_exit([&] { ::unlink(path.c_str()); });
  std::vector<std::string> arguments = {"/proc/self/exe", kMemoryCommand, "--threads",
                                        std::to_string(at::get_num_threads())};
  for (const std::string& library : common_.libraries)
    arguments.insert(arguments.end(), {"--load-library", library});
  if (const auto bits = kv_bits_of(model))
    arguments.insert(arguments.end(), {"--kv-bits", std::to_string(*bits)});
  arguments.insert(arguments.end(),
                   {"--", file_for(model.name(), common_), path.string(), method_});
  std::vector<double> megabytes(kRuns);
  for (double& run : megabytes) {
    const Finished measuring = run_process(arguments);
    if (!measuring.has_succeeded) fail_system("the process that measures memory failed");
    run = std::stod(measuring.output) / 1e6;
  }
  MetricResult result = mean_of(megabytes);
  result.protocol = {
      {"method", "peak of a new process that loads and calls the model, above its start"},
      {"device", "cpu"},
      {"runs", kRuns},
      {"input_shape", inputs[0].sizes().vec()}};
  return result;
}

void run_peak_memory(const std::string& model, const std::string& inputs, const std::string& method,
                     const Common& common) {
  const int64_t empty = peak_resident_bytes();
  const Opened opened = open_model(model, method, {.kv_bits = common.kv_bits});
  const SafetensorsReader file(inputs);
  const InferenceScope scope(opened.model);
  for (int call = 0; call < 3; ++call) {
    std::vector<at::Tensor> arguments;
    for (const auto& [name, entry] : file.entries()) {
      arguments.resize(std::max(arguments.size(), std::stoul(name) + 1));
      arguments[std::stoul(name)] = file.read(name);
    }
    run_with_cache(opened.model, scope, arguments);
  }
  std::cout << peak_resident_bytes() - empty << '\n';
}

}  // namespace torchsmash::cli
