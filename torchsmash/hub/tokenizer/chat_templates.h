#pragma once

#include <filesystem>
#include <string>

namespace torchsmash::hub {

/// Where a model keeps its chat templates other than the default one.
inline constexpr const char* kChatTemplatesFolder = "additional_chat_templates";

/// That of the template in one of a model's files; empty if it is not such a file.
inline std::string chat_template_name(const std::filesystem::path& file) {
  return file.parent_path() == kChatTemplatesFolder && file.extension() == ".jinja"
             ? file.stem().string()
             : "";
}

}  // namespace torchsmash::hub
