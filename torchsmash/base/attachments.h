#pragma once

#include <map>
#include <string>

namespace torchsmash {

/// UTF-8 text files, by name, that are stored inside a saved model: its config, its tokenizer.
using Attachments = std::map<std::string, std::string>;

}  // namespace torchsmash
