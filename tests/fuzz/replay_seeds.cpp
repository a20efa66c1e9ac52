// Runs each fuzz target on its seeds. One that is refused would lead the fuzzer nowhere.
#include <iostream>

#include "tests/fuzz/harness.h"
#include "torchsmash/base/files.h"

extern "C" {
int fuzz_hub(const uint8_t* data, size_t size);
int fuzz_model_file(const uint8_t* data, size_t size);
int fuzz_program(const uint8_t* data, size_t size);
int fuzz_settings(const uint8_t* data, size_t size);
int fuzz_state_dict(const uint8_t* data, size_t size);
}

int main(int argc, char** argv) {
  namespace fs = std::filesystem;
  if (argc != 2) return 2;
  int status = 0;
  for (const auto& [name, target] :
       {std::pair("hub", &fuzz_hub), std::pair("model_file", &fuzz_model_file),
        std::pair("program", &fuzz_program), std::pair("settings", &fuzz_settings),
        std::pair("state_dict", &fuzz_state_dict)}) {
    for (const fs::directory_entry& seed : fs::directory_iterator(fs::path(argv[1]) / name)) {
      const std::string bytes = torchsmash::read_file(seed.path());
      target(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
      if (torchsmash::fuzz::was_accepted) continue;
      std::cerr << seed.path() << " is refused\n";
      status = 1;
    }
  }
  return status;
}
