#include <unistd.h>

#include <iostream>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/cli/inputs.h"
#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/hub/models/text_generator.h"

namespace torchsmash::cli {
namespace {

hub::LanguageModel open_to_generate(const std::string& source, const Common& common) {
  // The fused GPU kernels take 16-bit floats. bf16 is only for a model that is saved in it or needs
  // its range, as it is too coarse for the logits of others.
  const bool uses_half = !common.dtype && !chosen_device(common).is_cpu();
  hub::LoadOptions loading;
  if (uses_half) loading.dtype.reset();
  hub::LanguageModel model = open_language_model(source, common, loading);
  if (!uses_half) return model;
  const hub::Settings config(parse_json(model.attachments().at("config.json"), "config.json"));
  const at::ScalarType own = model.network().parameters().front().scalar_type();
  const at::ScalarType type = own == at::kBFloat16 || hub::architecture_of(config).overflows_f16
                                  ? at::kBFloat16
                                  : at::kHalf;
  if (type != own) model.network().to(type);
  return model;
}

hub::GenerateOptions sampling_of(const GenerateArguments& arguments,
                                 const hub::LanguageModel& model) {
  hub::GenerateOptions options =
      arguments.chat ? hub::chat_defaults(model) : hub::GenerateOptions();
  // Greedy decoding would ignore these two.
  if ((arguments.top_k || arguments.top_p) && options.temperature == 0) options.temperature = 1;
  options.max_tokens = arguments.max_tokens.value_or(options.max_tokens);
  options.temperature = arguments.temperature.value_or(options.temperature);
  options.top_k = arguments.top_k.value_or(options.top_k);
  options.top_p = arguments.top_p.value_or(options.top_p);
  options.repetition_penalty = arguments.repetition_penalty.value_or(options.repetition_penalty);
  options.seed = arguments.seed;
  hub::check_sampling(options);
  return options;
}

nlohmann::json generation_json(const std::string& prompt, const hub::Generation& result) {
  return {{"prompt", prompt},
          {"text", result.text},
          {"tokens", result.tokens},
          {"prompt_tokens", result.prompt_tokens},
          {"prompt_ms", 1000 * result.prompt_seconds},
          {"tokens_per_second", result.tokens_per_second}};
}

void end_text(const hub::Generation& result) {
  std::cout << '\n' << std::flush;
  // The first token's time counts as the prompt's.
  if (result.tokens.size() > 1)
    std::cerr << fmt::format("{} tokens, {:.1f} tokens/s\n", result.tokens.size(),
                             result.tokens_per_second);
}

void continue_text(const hub::LanguageModel& model, const std::string& prompt,
                   hub::GenerateOptions options, const Common& common) {
  std::string unprinted = prompt;
  if (!common.json)
    options.on_text = [&](std::string_view text) {
      std::cout << std::exchange(unprinted, "") << text << std::flush;
    };
  const hub::Generation result = hub::generate(model, prompt, options);
  if (common.json) {
    print(generation_json(prompt, result));
  } else {
    std::cout << unprinted;
    end_text(result);
  }
  if (result.tokens.empty() && hub::has_chat_template(model))
    warn({"the model ended at once; it is a chat model, so give --chat to have it answer"});
}

/// Without a prompt, each line of standard input is a question.
void converse(const hub::LanguageModel& model, const GenerateArguments& arguments,
              hub::GenerateOptions options, const Common& common) {
  hub::Chat chat(model, {arguments.system, arguments.chat_template});
  if (!common.json)
    options.on_text = [](std::string_view text) { std::cout << text << std::flush; };
  const auto answer = [&](const std::string& question) {
    const std::string prompt = chat.prompt_for(question);
    const hub::Generation result = chat.reply(question, options);
    if (!common.json) end_text(result);
    return generation_json(prompt, result);
  };
  if (arguments.prompt) {
    const nlohmann::json result = answer(*arguments.prompt);
    if (common.json) print(result);
    return;
  }
  const bool is_terminal = ::isatty(STDIN_FILENO) != 0;
  if (is_terminal) std::cerr << "Each line is a message. Ctrl-D ends the chat.\n";
  for (std::string line;
       (std::cerr << (is_terminal ? "> " : "")) && std::getline(std::cin, line);) {
    if (trim(line).empty()) continue;
    const nlohmann::json result = answer(std::string(trim(line)));
    if (common.json) std::cout << shown(result) << '\n' << std::flush;
  }
}

}  // namespace

void run_generate(const GenerateArguments& arguments, const Common& common) {
  if (!arguments.chat && !arguments.prompt) fail("--prompt is required, except with --chat");
  const hub::LanguageModel model = open_to_generate(arguments.model, common);
  const hub::GenerateOptions options = sampling_of(arguments, model);
  if (arguments.chat) return converse(model, arguments, options, common);
  continue_text(model, arguments.prompt.value_or(""), options, common);
}

}  // namespace torchsmash::cli
