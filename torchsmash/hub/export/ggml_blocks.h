// Our codes in ggml's blocks of 32, which then stand for exactly the same values.
#pragma once

#include <string>
#include <variant>

#include "torchsmash/hub/export/gguf_file.h"
#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash::hub {

/// For f32, f16 or bf16.
GgmlType ggml_type_of(at::ScalarType type);

/// The smallest type that holds the weight's codes, or why there is none.
std::variant<GgmlType, std::string> ggml_type_of(const CompressedWeight& weight);

/// Bytes [rows, a row's blocks].
at::Tensor to_ggml_blocks(const CompressedWeight& weight, const GgmlType& type);

}  // namespace torchsmash::hub
