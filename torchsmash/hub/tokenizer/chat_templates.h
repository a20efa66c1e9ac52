#pragma once

#include <filesystem>
#include <string>

namespace torchsmash::hub {

/// The folder that holds a model's chat templates other than the default one.
inline constexpr const char* kChatTemplatesFolder = "additional_chat_templates";

/// Returns the name of the chat template in `file`, or an empty string if it is no such file.
inline std::string chat_template_name(const std::filesystem::path& file) {
  return file.parent_path() == kChatTemplatesFolder && file.extension() == ".jinja"
             ? file.stem().string()
             : "";
}

}  // namespace torchsmash::hub
