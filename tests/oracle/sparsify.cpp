// Usage: sparsify INPUT OUTPUT
// Runs each tensor through a DataNormSparsifier, with the config in the metadata under its name,
// and writes the mask. If the config has `table`, it writes the sparse quantized table instead.
#include <iostream>

#include "torchsmash/io/safetensors.h"
#include "torchsmash/torchsmash.h"

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: sparsify INPUT OUTPUT");
  const torchsmash::SafetensorsReader input(argv[1]);
  torchsmash::Safetensors output;
  for (const auto& [name, text] : input.metadata()) {
    nlohmann::json config = nlohmann::json::parse(text);
    const nlohmann::json order = config["table"];
    config.erase("table");
    const at::Tensor data = input.read(name);
    torchsmash::DataNormSparsifier sparsifier;
    sparsifier.add_data("weight", data, config);
    if (order.is_null()) {
      sparsifier.step();
      output.tensors[name] = sparsifier.get_mask("weight");
      continue;
    }
    const auto table = torch::nn::Embedding::from_pretrained(data);
    post_training_sparse_quantize(table, sparsifier, {.sparsify_first = order == "sparsify_first"});
    output.tensors[name] = torchsmash::dense(table->weight);
  }
  output.write(argv[2]);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
