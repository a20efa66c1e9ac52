#include "torchsmash/hub/models/tokenizer_config.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/download/repository.h"
#include "torchsmash/hub/tokenizer/tokenizer_file.h"

namespace torchsmash::hub {

using nlohmann::json;

json settings_in(const Attachments& files, const char* name) {
  return files.contains(name) ? parse_json(files.at(name), name) : json();
}

std::string token_for(const Attachments& files, const char* role) {
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    const json settings = settings_in(files, name);
    const json& entry = member(settings, role);
    const json& text = entry.is_object() ? member(entry, "content") : entry;
    if (text.is_string()) return text;
  }
  return "";
}

std::optional<int64_t> single_token(const Tokenizer& tokenizer, const std::string& text) {
  const std::vector<int64_t> ids = tokenizer.encode(text);
  return ids.size() == 1 ? std::optional(ids[0]) : std::nullopt;
}

std::map<std::string, std::string> chat_templates_in(const Attachments& files) {
  std::map<std::string, std::string> templates;
  for (const auto& [path, text] : files) {
    const std::string name = path == "chat_template.jinja" ? "default" : chat_template_name(path);
    if (!name.empty()) templates[name] = text;
  }
  if (!templates.empty()) return templates;
  const json settings = settings_in(files, "tokenizer_config.json");
  const json& chat = member(settings, "chat_template");
  if (chat.is_string()) templates["default"] = chat;
  if (!chat.is_array()) return templates;
  for (const json& item : chat) {
    if (!member(item, "name").is_string() || !member(item, "template").is_string())
      fail("each chat template in tokenizer_config.json needs a name and a template");
    templates[item.at("name")] = item.at("template");
  }
  return templates;
}

}  // namespace torchsmash::hub
