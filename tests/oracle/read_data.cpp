// Usage: read_data SOURCE OUTPUT [PROCESSOR]
// Writes each batch of one sample as "SET.INDEX.input" and "SET.INDEX.label".
#include <iostream>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub.h"
#include "torchsmash/io/safetensors.h"

int main(int argc, char** argv) try {
  using namespace torchsmash;
  if (argc < 3) fail("usage: read_data SOURCE OUTPUT [PROCESSOR]");
  const DataModule data = hub::load_data(
      argv[1], {.batch_size = 1, .processor = argc > 3 ? hub::load_processor(argv[3]) : nullptr});
  Safetensors file;
  for (const auto& [name, set] : {std::pair("train", data.train()),
                                  {"validation", data.validation()},
                                  {"test", data.test()}}) {
    for (int64_t i = 0; i < set.size(); ++i) {
      const Batch batch = set.batch(i);
      file.tensors[fmt::format("{}.{}.input", name, i)] = batch.inputs[0].contiguous();
      if (batch.labels.defined()) file.tensors[fmt::format("{}.{}.label", name, i)] = batch.labels;
    }
  }
  file.write(argv[2]);
} catch (const torchsmash::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
