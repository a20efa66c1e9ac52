// Usage: run_script MODEL DATA OUTPUT
// Runs a .pt2 or TorchScript file on packed weights, with all the data as one batch. The output
// file has the scored tensor as "output", and each tensor as "output.PATH". Its metadata counts the
// dense fallbacks of weights that have a kernel.
#include <iostream>

#include "torchsmash/io/safetensors.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/layers.h"
#include "torchsmash/torchsmash.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

int main(int argc, char** argv) try {
  using namespace torchsmash;
  if (argc != 4) throw std::invalid_argument("usage: run_script MODEL DATA OUTPUT");
  const Model model = open_program(argv[1]).value();
  const Batch batch = DataModule::from_safetensors(argv[2], model.input_names(), 1 << 20).batch(0);
  const at::NoGradGuard no_grad;
  model.backend().enter_eval_mode();
  const c10::IValue output = model.forward(batch.inputs);
  Safetensors result{{{"output", select_output(model, output)}}};
  for (const auto& [path, tensor] : tensors_in(output)) result.tensors["output." + path] = tensor;
  int64_t fallbacks = 0;
  for (const Layer& layer : find_layers(model)) {
    if (is_packed(layer.tensor()) && layer.usage.fusable)
      fallbacks += source_of(layer.tensor())->packed->calls().dense;
  }
  result.metadata["fallbacks"] = std::to_string(fallbacks);
  result.write(argv[3]);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
