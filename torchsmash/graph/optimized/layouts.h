#pragma once

#include "torchsmash/graph/graph.h"

namespace torchsmash {

/// Makes a node that LibTorch runs work, and work fast, on a first operand of any layout. Its
/// result must be free to have any layout too.
void adapt_to_any_layout(Node& node);

}  // namespace torchsmash
