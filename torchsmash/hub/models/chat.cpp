#include "torchsmash/hub/models/chat.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/models/chat_format.h"
#include "torchsmash/hub/models/settings.h"
#include "torchsmash/hub/models/text_generator.h"
#include "torchsmash/hub/models/tokenizer_config.h"

namespace torchsmash::hub {
namespace {

std::string checked_message(const std::string& text) {
  if (const auto offset = find_invalid_utf8(text))
    fail("the message is not valid UTF-8 at byte {}", *offset);
  return text;
}

}  // namespace

GenerateOptions chat_defaults(const LanguageModel& model) {
  constexpr const char* kFile = "generation_config.json";
  constexpr int64_t kTopKOfTransformers = 50;
  GenerateOptions options{.max_tokens = 2048};
  if (!model.attachments().contains(kFile)) return options;
  const Settings own(settings_in(model.attachments(), kFile), kFile);
  options.temperature = own.flag("do_sample", false) ? own.numbers("temperature", {1})[0] : 0;
  options.top_k = own.integer("top_k", kTopKOfTransformers);
  options.top_p = own.number("top_p", 1);
  options.repetition_penalty = own.number("repetition_penalty", 1);
  return options;
}

bool has_chat_template(const LanguageModel& model) {
  return !chat_templates_in(model.attachments()).empty();
}

struct Chat::State {
  LanguageModel model;
  ChatTemplate layout;
  std::optional<std::string> system;
  std::vector<std::string> turns = {};
  TextGenerator generator = TextGenerator(model);
};

Chat::Chat(const LanguageModel& model, const ChatOptions& options)
    : state_(std::make_unique<State>(model, ChatTemplate(model.attachments(), options.format),
                                     options.system)) {
  if (options.system) checked_message(*options.system);
}

Chat::~Chat() = default;

std::string Chat::prompt_for(const std::string& question) const {
  std::vector<std::string> turns = state_->turns;
  turns.push_back(checked_message(question));
  return state_->layout.render(state_->system, turns);
}

Generation Chat::reply(const std::string& question, const GenerateOptions& options) {
  const LanguageModel& model = state_->model;
  const Tokenizer& tokenizer = *model.tokenizer();
  std::vector<int64_t> ends = model.end_tokens();
  if (const auto own = single_token(tokenizer, state_->layout.end_of_reply())) ends.push_back(*own);
  GenerateOptions own = options;
  own.seed += state_->turns.size();  // Each turn has other random draws.
  Generation result = state_->generator.generate(tokenizer.encode(prompt_for(question)), ends, own,
                                                 /*starts_new_text=*/true);
  add(question, valid_utf8(result.text));
  return result;
}

void Chat::add(const std::string& question, const std::string& answer) {
  state_->turns.insert(state_->turns.end(), {checked_message(question), checked_message(answer)});
}

}  // namespace torchsmash::hub
