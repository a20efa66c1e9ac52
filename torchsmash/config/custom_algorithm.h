#pragma once

#include "torchsmash/algorithms/common/algorithm.h"

namespace torchsmash {

/// Throws if a user's algorithm is declared wrongly. Otherwise returns it with safe settings, and
/// with an `apply` that cannot change the model and whose results are checked.
Algorithm vetted(Algorithm algorithm);

}  // namespace torchsmash
