#pragma once

#include <string_view>

namespace torchsmash {

/// The kind of layer that a tensor belongs to.
enum class Role { kLinear, kConvolution, kEmbedding, kAttention, kRecurrent, kOther };

/// Returns "linear", "convolution" and so on.
std::string_view to_string(Role role);

}  // namespace torchsmash
