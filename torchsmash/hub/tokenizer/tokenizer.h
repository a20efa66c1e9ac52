#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "torchsmash/data/tokenizer.h"

namespace torchsmash::hub {

/// Builds the BPE, Unigram or WordPiece tokenizer that the text of a `tokenizer.json` describes. A
/// setting that would change the ids, and that is not supported, is refused by name.
std::shared_ptr<const Tokenizer> parse_tokenizer(std::string tokenizer_json,
                                                 std::string_view tokenizer_config_json = "{}");

/// Reads a `tokenizer.json`, and the `tokenizer_config.json` beside it if there is one, and builds
/// the tokenizer as `parse_tokenizer` does.
std::shared_ptr<const Tokenizer> load_tokenizer(const std::filesystem::path& tokenizer_json);

}  // namespace torchsmash::hub
