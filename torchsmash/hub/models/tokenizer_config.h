// What a model's other files say about its tokens and its chats.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <map>
#include <optional>
#include <string>

#include "torchsmash/data/tokenizer.h"

namespace torchsmash::hub {

/// Parses one of the files. Returns null if there is no such file.
nlohmann::json settings_in(const Attachments& files, const char* name);

/// Returns the text of the token for a role such as "eos_token", or an empty one.
std::string token_for(const Attachments& files, const char* role);

/// Returns the id of a text that is one whole token.
std::optional<int64_t> single_token(const Tokenizer& tokenizer, const std::string& text);

/// Returns the chat templates by name, of which one is "default". Template files override those in
/// `tokenizer_config.json`.
std::map<std::string, std::string> chat_templates_in(const Attachments& files);

}  // namespace torchsmash::hub
