// Usage: program_contender MODEL.pt2 INPUTS.safetensors [OUTPUTS.safetensors]
// Our side in the races of whole programs. It calls the program once, and writes any outputs in
// order. Then, for each line "THREADS CALLS" that it reads, it prints the mean seconds of a call.
#include <ATen/Parallel.h>

#include <iostream>

#include "benchmarks/interleave.h"
#include "torchsmash/base/stopwatch.h"
#include "torchsmash/io/safetensors.h"
#include "torchsmash/runtime.h"
#include "torchsmash/runtime/merged_call.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

int main(int argc, char** argv) try {
  using namespace torchsmash;
  if (argc < 3) throw std::invalid_argument("usage: program_contender MODEL INPUTS [OUTPUTS]");
  const at::NoGradGuard no_grad;
  const Stopwatch loading;
  const Program program = load_program(argv[1]);
  const double load_seconds = loading.seconds();
  const SafetensorsReader file(argv[2]);
  std::vector<c10::IValue> inputs(file.entries().size());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = file.read("input." + std::to_string(i));

  Safetensors outputs;
  map_tensors(program.forward(inputs), [&](const at::Tensor& tensor) {
    if (argc > 3) outputs.tensors.emplace(std::to_string(outputs.tensors.size()), tensor);
    return tensor;
  });
  if (argc > 3) outputs.write(argv[3]);
  nlohmann::json dequantized = nlohmann::json::array();
  for (const auto& [name, tensor] : program.tensors()) {
    if (is_packed(tensor) && source_of(tensor)->packed->calls().dense > 0)
      dequantized.push_back(name);
  }
  std::cout << nlohmann::json{{"dequantized", dequantized}, {"load_seconds", load_seconds}} << '\n'
            << std::flush;

  int threads = 0;
  for (int calls = 0; std::cin >> threads >> calls;) {
    at::set_num_threads(threads);
    const auto work = [&] {
      for (int i = 0; i < calls; ++i) program.forward(inputs);
    };
    std::cout << benchmarks::seconds_of(work) / calls << '\n' << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
