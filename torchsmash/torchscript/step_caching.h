#pragma once

#include <string>

#include "torchsmash/base/target_modules.h"
#include "torchsmash/torchscript/graphs.h"

namespace torchsmash {

/// Makes `method` run the blocks in `targets` once in `interval` calls, and reuse their outputs in
/// between. `copy` is from `copy_structure`, and is changed.
jit::Module add_step_cache(const jit::Module& copy, const std::string& method,
                           const TargetModules& targets, int64_t interval);

}  // namespace torchsmash
