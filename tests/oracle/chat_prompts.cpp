// Usage: chat_prompts MODEL CHATS
// Prints the prompt of each chat. CHATS is a JSON list of [system message or null, [turn, ...]].
#include <iostream>

#include "torchsmash/hub.h"

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  const auto model = torchsmash::hub::load_language_model(argv[1]);
  nlohmann::json prompts;
  for (const nlohmann::json& entry : nlohmann::json::parse(argv[2])) {
    torchsmash::hub::ChatOptions options;
    if (!entry[0].is_null()) options.system = entry[0].get<std::string>();
    torchsmash::hub::Chat chat(model, options);
    const std::vector<std::string> turns = entry[1];
    for (size_t i = 0; i + 1 < turns.size(); i += 2) chat.add(turns[i], turns[i + 1]);
    prompts.push_back(chat.prompt_for(turns.back()));
  }
  std::cout << prompts << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
