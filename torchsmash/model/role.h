#pragma once

#include <string_view>

namespace torchsmash {

/// What a tensor does in its model.
enum class Role { kLinear, kConvolution, kEmbedding, kAttention, kRecurrent, kOther };

/// "linear", "convolution" and so on.
std::string_view to_string(Role role);

}  // namespace torchsmash
