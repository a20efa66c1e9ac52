#pragma once

#include <array>
#include <string_view>

namespace torchsmash {

/// The kind of layer that a tensor belongs to.
enum class Role { kLinear, kConvolution, kEmbedding, kAttention, kRecurrent, kOther };

/// Returns "linear", "convolution" and so on.
inline std::string_view to_string(Role role) {
  // In the order of `Role`.
  constexpr std::array kNames = {"linear",    "convolution", "embedding",
                                 "attention", "recurrent",   "other"};
  return kNames.at(static_cast<size_t>(role));
}

}  // namespace torchsmash
