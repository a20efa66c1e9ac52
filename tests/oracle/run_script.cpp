// Usage: run_script MODEL DATA OUTPUT
// Runs a TorchScript file on packed weights, with all the data as one batch. The output file's
// metadata counts the dense fallbacks of weights that have a kernel.
#include <iostream>

#include "torchsmash/io/safetensors.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/layers.h"
#include "torchsmash/torchsmash.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

int main(int argc, char** argv) try {
  using namespace torchsmash;
  if (argc != 4) throw std::invalid_argument("usage: run_script MODEL DATA OUTPUT");
  const Model model = Model::from_torchscript(argv[1]);
  const Batch batch = DataModule::from_safetensors(argv[2], model.input_names(), 1 << 20).batch(0);
  const at::Tensor output = select_output(model, InferenceScope(model).run(batch.inputs));
  int64_t fallbacks = 0;
  for (const Layer& layer : find_layers(model)) {
    if (is_packed(layer.tensor()) && layer.usage.fusable)
      fallbacks += source_of(layer.tensor())->packed->calls().dense;
  }
  Safetensors{{{"output", output}}, {{"fallbacks", std::to_string(fallbacks)}}}.write(argv[3]);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
