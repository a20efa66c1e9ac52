#include "torchsmash/cli/fresh_memory.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <iostream>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/cli/inputs.h"
#include "torchsmash/evaluation/resident_memory.h"
#include "torchsmash/evaluation/running_mean.h"
#include "torchsmash/io/safetensors.h"
#include "torchsmash/model/inference.h"

namespace torchsmash::cli {
namespace {

/// Runs this program, and returns what it prints.
std::string run_self(std::vector<std::string> arguments) {
  std::vector<char*> pointers(arguments.size() + 1);
  std::ranges::transform(arguments, pointers.begin(),
                         [](std::string& text) { return text.data(); });
  const int output = ::memfd_create("output", MFD_CLOEXEC);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  const auto clean_up = c10::make_scope_exit([&] {
    ::posix_spawn_file_actions_destroy(&actions);
    ::close(output);
  });
  ::posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  pid_t child = 0;
  int status = 0;
  if (::posix_spawn(&child, "/proc/self/exe", &actions, nullptr, pointers.data(), environ) != 0 ||
      ::waitpid(child, &status, 0) != child || status != 0) {
    fail_system("the process that measures memory failed");
  }
  return read_file(fmt::format("/proc/self/fd/{}", output));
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
  std::vector<std::string> arguments = {"torchsmash", kMemoryCommand, "--threads",
                                        std::to_string(at::get_num_threads())};
  for (const std::string& library : libraries_)
    arguments.insert(arguments.end(), {"--load-library", library});
  arguments.insert(arguments.end(), {"--", model.name(), path.string(), method_});
  std::vector<double> megabytes(kRuns);
  for (double& run : megabytes) run = std::stod(run_self(arguments)) / 1e6;
  MetricResult result = mean_of(megabytes);
  result.protocol = {
      {"method", "peak of a new process that loads and calls the model, above its start"},
      {"device", "cpu"},
      {"runs", kRuns},
      {"input_shape", inputs[0].sizes().vec()}};
  return result;
}

void run_peak_memory(const std::string& model, const std::string& inputs,
                     const std::string& method) {
  const int64_t empty = peak_resident_bytes();
  const Opened opened = open_model(model, method, {});
  const SafetensorsReader file(inputs);
  const InferenceScope scope(opened.model);
  for (int call = 0; call < 3; ++call) {
    std::vector<at::Tensor> arguments;
    for (const auto& [name, entry] : file.entries()) {
      arguments.resize(std::max(arguments.size(), std::stoul(name) + 1));
      arguments[std::stoul(name)] = file.read(name);
    }
    scope.run(arguments);
  }
  std::cout << peak_resident_bytes() - empty << '\n';
}

}  // namespace torchsmash::cli
