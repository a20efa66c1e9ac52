#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <vector>

namespace torchsmash::hub {

/// The limit is 16,384 x 16,384 pixels, which is beyond any camera.
inline constexpr int64_t kMaxPixels = int64_t{1} << 28U;

/// Decodes a JPEG or PNG file, whatever its extension, to uint8 RGB [3, height, width]. As in PIL,
/// alpha is dropped, and neither the EXIF orientation nor a colour profile is applied.
at::Tensor read_image(const std::filesystem::path& path);

/// Returns float samples [time], which are the mean of the channels, and their rate in Hz.
std::vector<at::Tensor> read_sound(const std::filesystem::path& path);

}  // namespace torchsmash::hub
