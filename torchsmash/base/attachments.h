#pragma once

#include <map>
#include <string>

namespace torchsmash {

/// Named UTF-8 text files that are stored inside a saved model, such as its config and tokenizer.
using Attachments = std::map<std::string, std::string>;

}  // namespace torchsmash
