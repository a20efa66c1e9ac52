#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <optional>
#include <vector>

namespace torchsmash::hub {

/// One part of a model's input: a special token, or the place of a text.
struct FramePiece {
  std::optional<int64_t> token;
  int text = 0;      ///< Without a token, 0 stands for the first text and 1 for the second.
  int64_t type = 0;  ///< Its `token_type_ids`.
};

/// Returns how the `post_processor` of a `tokenizer.json` lays out one text, or a pair.
std::vector<FramePiece> frame_of(const nlohmann::json& post_processor, bool is_pair);

}  // namespace torchsmash::hub
