#pragma once

#include <string>
#include <vector>

namespace torchsmash::cli {

struct Finished {
  bool has_succeeded = false;
  std::string output;  ///< Its standard output. Its standard error is ours.
};

/// Runs the program at `arguments[0]` to its end.
Finished run_process(std::vector<std::string> arguments);

}  // namespace torchsmash::cli
