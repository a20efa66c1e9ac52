// The chat templates that can be applied without a Jinja interpreter.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "torchsmash/base/attachments.h"

namespace torchsmash::hub {

struct ChatFormat;

/// Lays out a conversation as one model expects it.
class ChatTemplate {
 public:
  /// Takes the format `name`, or else the one whose template the model's `files` hold. That must be
  /// a known text, since a small edit can change what a template gives.
  ChatTemplate(const Attachments& files, const std::string& name);

  /// `turns` alternate between the user and the assistant, and start and end with the user.
  std::string render(const std::optional<std::string>& system,
                     const std::vector<std::string>& turns) const;

  /// Returns the text with which the assistant ends its turn.
  std::string end_of_reply() const;

 private:
  std::string filled(std::string_view pattern, std::string_view text = "") const;

  const ChatFormat* format_ = nullptr;
  std::optional<std::string> default_system_;
  std::string start_token_;
  std::string end_token_;
};

}  // namespace torchsmash::hub
