#pragma once

#include <memory>
#include <optional>
#include <string>

#include "torchsmash/hub/models/generate.h"

namespace torchsmash::hub {

struct ChatOptions {
  std::optional<std::string> system =
      {};  ///< Without it, the template's own applies, if it has one.
  /// Names a format, such as "chatml", for a model whose own template is not known.
  std::string format = {};
};

/// Returns the sampling settings of the model's `generation_config.json`, with room for a long
/// reply.
GenerateOptions chat_defaults(const LanguageModel& model);

bool has_chat_template(const LanguageModel& model);

/// A conversation under the model's chat template. It keeps its KV cache between turns.
class Chat {
 public:
  explicit Chat(const LanguageModel& model, const ChatOptions& options = {});
  Chat(const Chat&) = delete;
  Chat& operator=(const Chat&) = delete;
  ~Chat();

  /// Returns the text that the model would continue to answer `question`.
  std::string prompt_for(const std::string& question) const;

  /// Generates the answer, and adds both to the conversation.
  Generation reply(const std::string& question, const GenerateOptions& options);

  /// Adds an earlier exchange, without running the model.
  void add(const std::string& question, const std::string& answer);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace torchsmash::hub
