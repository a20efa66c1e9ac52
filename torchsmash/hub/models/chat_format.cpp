#include "torchsmash/hub/models/chat_format.h"

#include <fmt/chrono.h>

#include <ctime>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/fnv1a.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/models/tokenizer_config.h"
#include "torchsmash/hub/tokenizer/unicode.h"

namespace torchsmash::hub {

/// The patterns can name `{text}`, `{bos}`, `{eos}` and `{today}`.
struct ChatFormat {
  enum class SystemPlace { kOwnTurn, kFirstQuestion, kLastQuestion };

  /// What loses the white space around it.
  enum class Trim { kNothing, kReplies, kTurns, kTurnsWithSystem, kEverything };

  std::string_view name;
  std::string_view start;
  std::string_view system;
  std::string_view user;
  std::string_view assistant;
  std::string_view reply;  ///< It comes after the last question.
  std::string_view end_of_reply = "{eos}";
  SystemPlace system_place = SystemPlace::kOwnTurn;
  Trim trim = Trim::kNothing;
  bool always_has_system = false;
  bool forgets_thoughts = false;  ///< Earlier replies lose all up to `</think>`.
};

namespace {

const std::vector<ChatFormat>& chat_formats() {
  using enum ChatFormat::SystemPlace;
  using enum ChatFormat::Trim;
  static const std::vector<ChatFormat> formats = [] {
    const ChatFormat chatml = {"chatml",
                               "",
                               "<|im_start|>system\n{text}<|im_end|>\n",
                               "<|im_start|>user\n{text}<|im_end|>\n",
                               "<|im_start|>assistant\n{text}<|im_end|>\n",
                               "<|im_start|>assistant\n",
                               "<|im_end|>"};
    const ChatFormat llama3 = {"llama3",
                               "{bos}",
                               "<|start_header_id|>system<|end_header_id|>\n\n{text}<|eot_id|>",
                               "<|start_header_id|>user<|end_header_id|>\n\n{text}<|eot_id|>",
                               "<|start_header_id|>assistant<|end_header_id|>\n\n{text}<|eot_id|>",
                               "<|start_header_id|>assistant<|end_header_id|>\n\n",
                               "<|eot_id|>",
                               kOwnTurn,
                               kEverything};
    const auto thinking = [&](std::string_view name, std::string_view reply) {
      ChatFormat format = chatml;
      std::tie(format.name, format.reply, format.forgets_thoughts) = std::tuple(name, reply, true);
      return format;
    };
    const auto dated = [&](std::string_view name, std::string_view system) {
      ChatFormat format = llama3;
      std::tie(format.name, format.system, format.always_has_system) =
          std::tuple(name, system, true);
      return format;
    };
    return std::vector<ChatFormat>{
        chatml,
        thinking("qwen3", chatml.reply),
        thinking("qwen3-thinking", "<|im_start|>assistant\n<think>\n"),
        llama3,
        dated(
            "llama3.1",
            "<|start_header_id|>system<|end_header_id|>\n\nCutting Knowledge Date: December 2023\n"
            "Today Date: 26 Jul 2024\n\n{text}<|eot_id|>"),
        dated(
            "llama3.2",
            "<|start_header_id|>system<|end_header_id|>\n\nCutting Knowledge Date: December 2023\n"
            "Today Date: {today}\n\n{text}<|eot_id|>"),
        {"llama2", "", "<<SYS>>\n{text}\n<</SYS>>\n\n", "{bos}[INST] {text} [/INST]",
         " {text} {eos}", "", "{eos}", kFirstQuestion, kTurnsWithSystem},
        {"mistral-v1", "{bos}", "{text}\n\n", "[INST] {text} [/INST]", "{text}{eos}", "", "{eos}",
         kFirstQuestion},
        {"mistral-v2", "{bos}", "{text}\n\n", " [INST] {text} [/INST]", " {text}{eos}", "", "{eos}",
         kFirstQuestion},
        {"mistral-v3", "{bos}", "{text}\n\n", "[INST] {text}[/INST]", " {text}{eos}", "", "{eos}",
         kLastQuestion, kReplies},
        {"mistral-nemo", "{bos}", "{text}\n\n", "[INST]{text}[/INST]", "{text}{eos}", "", "{eos}",
         kLastQuestion},
        {"gemma", "{bos}", "{text}\n\n", "<start_of_turn>user\n{text}<end_of_turn>\n",
         "<start_of_turn>model\n{text}<end_of_turn>\n", "<start_of_turn>model\n", "<end_of_turn>",
         kFirstQuestion, kTurns},
        {"zephyr", "", "<|system|>\n{text}{eos}\n", "<|user|>\n{text}{eos}\n",
         "<|assistant|>\n{text}{eos}\n", "<|assistant|>\n"}};
  }();
  return formats;
}

struct KnownTemplate {
  uint64_t hash;  ///< FNV-1a of its text, without the white space around it.
  std::string_view format;
  const char* default_system = nullptr;
};

constexpr const char* kQwenSystem =
    "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.";

constexpr KnownTemplate kKnownTemplates[] = {
    {0x45EC583D4D25BC3A, "chatml",
     "You are a helpful AI assistant named SmolLM, trained by Hugging Face"},
    {0x8A87094E0E1E24C5, "chatml", "You are a helpful assistant."},  // Qwen2
    {0xC867DA37C989D41F, "chatml", "You are a helpful assistant"},   // Its base models
    {0xE642CE246D7F2E3D, "chatml", kQwenSystem},                     // Qwen2.5
    {0xADAA2A0BBAC0305F, "chatml", kQwenSystem},
    {0x16BC91FC7006A16D, "chatml", "You are a helpful assistant."},  // Its base models
    {0x3751FE8EA48448AB, "chatml"},                                  // Qwen3 Instruct 2507
    {0x69358583E08559DB, "qwen3"},
    {0x959A4551391A6549, "qwen3"},
    {0x2BFDB7AA9754484E, "qwen3"},
    {0xCD0D41A64DFCE181, "qwen3-thinking"},
    {0xF344EECF1BD3A427, "llama2"},
    {0x0E60067A5537498E, "llama3"},
    {0x74891E390E614AE2, "llama3"},
    {0xCC0368E1FFB6B958, "llama3.1"},
    {0x368F4C34B8554414, "llama3.2"},
    {0x8C734B90B4F8D84D, "mistral-v1"},
    {0x46EAC0BF5C765C47, "mistral-v2"},
    {0x2487E6E79D6345CF, "mistral-v3"},
    {0x20783E9D94168233, "mistral-nemo"},
    {0xD19B6FF3A49DEEA5, "gemma"},
    {0xCD8B49000DB02C2C, "zephyr"}};

const KnownTemplate& known_template(const Attachments& files,
                                    const std::vector<std::string>& names) {
  const std::map<std::string, std::string> templates = chat_templates_in(files);
  const bool has_one = templates.contains("default");
  const uint64_t hash = fnv1a(has_one ? trim(templates.at("default")) : "");
  const auto* const known = std::ranges::find(kKnownTemplates, hash, &KnownTemplate::hash);
  if (known == std::end(kKnownTemplates))
    fail("{}; --chat-template names its format, among {}",
         has_one ? "the model's chat_template is none that torchsmash knows"
                 : "the model has no chat_template",
         fmt::join(names, ", "));
  return *known;
}

std::string stripped(std::string_view text) {
  text.remove_prefix(leading_space(text));
  return std::string(text.substr(0, text.size() - trailing_space(text)));
}

std::string without_thoughts(const std::string& reply) {
  constexpr std::string_view kEnd = "</think>";
  const size_t end = reply.rfind(kEnd);
  if (end == std::string::npos) return reply;
  return reply.substr(std::min(reply.size(), reply.find_first_not_of('\n', end + kEnd.size())));
}

}  // namespace

ChatTemplate::ChatTemplate(const Attachments& files, const std::string& name)
    : start_token_(token_for(files, "bos_token")), end_token_(token_for(files, "eos_token")) {
  const std::vector<std::string> names =
      names_of(chat_formats(), [](const ChatFormat& format) { return std::string(format.name); });
  std::string chosen = normalized(name);
  if (name.empty()) {
    const KnownTemplate& known = known_template(files, names);
    chosen = known.format;
    if (known.default_system != nullptr) default_system_ = known.default_system;
  }
  const auto found = std::ranges::find(chat_formats(), chosen, &ChatFormat::name);
  if (found == chat_formats().end()) fail_unknown("chat template", name, names);
  format_ = &*found;
  if (format_->always_has_system) default_system_ = "";
}

std::string ChatTemplate::filled(std::string_view pattern, std::string_view text) const {
  for (const auto& [role, token] : {std::pair("{bos}", &start_token_), {"{eos}", &end_token_}}) {
    if (token->empty() && pattern.find(role) != std::string_view::npos)
      fail("the chat format {} needs a {:.3}_token in tokenizer_config.json", format_->name,
           role + 1);
  }
  const std::time_t now = std::time(nullptr);
  std::tm today = {};
  ::localtime_r(&now, &today);
  return fmt::format(fmt::runtime(pattern), fmt::arg("text", text), fmt::arg("bos", start_token_),
                     fmt::arg("eos", end_token_),
                     fmt::arg("today", fmt::format("{:%d %b %Y}", today)));
}

std::string ChatTemplate::render(const std::optional<std::string>& system,
                                 const std::vector<std::string>& turns) const {
  using enum ChatFormat::SystemPlace;
  using enum ChatFormat::Trim;
  const ChatFormat& format = *format_;
  std::string instructions;
  if (const std::optional<std::string>& text = system ? system : default_system_)
    instructions = filled(format.system, format.trim == kEverything ? stripped(*text) : *text);
  std::string prompt = filled(format.start) + (format.system_place == kOwnTurn ? instructions : "");
  for (size_t i = 0; i < turns.size(); ++i) {
    std::string text = turns[i];
    if (i % 2 == 1) {
      if (format.forgets_thoughts) text = without_thoughts(text);
      prompt += filled(format.assistant, format.trim == kNothing ? text : stripped(text));
      continue;
    }
    if (format.trim == kTurns || format.trim == kEverything) text = stripped(text);
    if (format.system_place != kOwnTurn &&
        i == (format.system_place == kFirstQuestion ? 0 : turns.size() - 1))
      text.insert(0, instructions);
    prompt += filled(format.user, format.trim == kTurnsWithSystem ? stripped(text) : text);
  }
  return prompt + filled(format.reply);
}

std::string ChatTemplate::end_of_reply() const { return filled(format_->end_of_reply); }

}  // namespace torchsmash::hub
