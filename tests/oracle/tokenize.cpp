// Prints what the tokenizer makes of a text, for test_tokenizer.py to compare with its oracle.

#include <nlohmann/json.hpp>

#include <iostream>
#include <string>

#include "torchsmash/base/error.h"
#include "torchsmash/base/files.h"
#include "torchsmash/hub/tokenizer/tokenizer.h"

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: tokenize TOKENIZER_JSON TEXT_FILE\n";
    return 2;
  }
  try {
    const auto tokenizer = torchsmash::hub::load_tokenizer(argv[1]);
    const auto ids = tokenizer->encode(torchsmash::read_file(argv[2]));
    const nlohmann::json result = {{"ids", ids},
                                   {"prefix", tokenizer->prefix()},
                                   {"suffix", tokenizer->suffix()},
                                   {"decoded", tokenizer->decode(ids)}};
    // A vocabulary that lacks some bytes leaves broken characters, which JSON cannot hold.
    std::cout << result.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) << '\n';
  } catch (const torchsmash::Error& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
  return 0;
}
