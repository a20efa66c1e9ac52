#pragma once

#include <cstddef>
#include <memory>

namespace torchsmash {

/// Zeroed memory, aligned to 64 bytes, for a packed weight.
///
/// A GEMV reads each byte of a weight once, and misses the TLB on every small page. So all but the
/// smallest weights are laid side by side in huge pages.
std::shared_ptr<std::byte> allocate_weight(size_t bytes);

}  // namespace torchsmash
