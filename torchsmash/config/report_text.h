#pragma once

#include <nlohmann/json.hpp>

#include <string>

namespace torchsmash {

/// `WeightReport::kernel` of a packed weight that each call dequantizes.
inline constexpr const char* kDenseKernel = "dense";

/// Describes `SearchReport::quality`, which must not be null.
std::string quality_text(const nlohmann::json& quality);

}  // namespace torchsmash
