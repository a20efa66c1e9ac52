// Repacks quantized weights, without loss, into ggml's blocks of 32 elements.
#pragma once

#include <string>
#include <variant>

#include "torchsmash/hub/export/gguf_file.h"
#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash::hub {

/// Returns the ggml type for f32, f16 or bf16.
GgmlType ggml_type_of(at::ScalarType type);

/// Returns the smallest type that holds the weight's codes, or the reason why there is none.
std::variant<GgmlType, std::string> ggml_type_of(const CompressedWeight& weight);

/// Returns the packed blocks as uint8 [rows, bytes per row].
at::Tensor to_ggml_blocks(const CompressedWeight& weight, const GgmlType& type);

}  // namespace torchsmash::hub
