#include "torchsmash/device/cpu_kernels.h"

#include <cstdlib>
#include <vector>

#include "torchsmash/base/fail.h"

namespace torchsmash {

const kernels::KernelSet& active_kernels() {
  static const kernels::KernelSet* const chosen = [] {
    const auto sets = kernels::supported_kernel_sets();
    const char* wanted = std::getenv("TORCHSMASH_ISA");
    if (wanted == nullptr || *wanted == '\0') return sets.data();
    std::vector<std::string_view> names;
    for (const kernels::KernelSet& set : sets) {
      if (set.name == wanted) return &set;
      names.push_back(set.name);
    }
    fail("TORCHSMASH_ISA is '{}', but this CPU runs only: {}", wanted, fmt::join(names, ", "));
  }();
  return *chosen;
}

}  // namespace torchsmash
