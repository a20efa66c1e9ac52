// Usage: model_benchmark [MODEL [ALGORITHM]...]
// Decoding and prefill speed of a language model, compressed and in float32.
#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <iostream>

#include "benchmarks/interleave.h"
#include "torchsmash/hub.h"

namespace torchsmash::benchmarks {
namespace {

constexpr int kRounds = 9;
constexpr int64_t kDecodedTokens = 64;
constexpr int64_t kPromptTokens = 256;

double seconds_a_decoded_token(const hub::LanguageModel& model) {
  const hub::GenerateOptions options = {.max_tokens = kDecodedTokens, .stop_at_end_token = false};
  return 1 / hub::generate(model, "Once upon a time", options).tokens_per_second;
}

double seconds_a_prompt_token(const hub::LanguageModel& model) {
  const c10::InferenceMode inference;
  const at::Tensor ids = at::randint(model.network().vocabulary_size(), {1, kPromptTokens});
  hub::KvCache cache;
  return seconds_of([&] { model.network().next_logits(ids, cache); }) / kPromptTokens;
}

void run(const std::string& source, const std::vector<std::string>& algorithms) {
  std::vector<hub::LanguageModel> models = {hub::load_language_model(source)};
  for (const std::string& algorithm : algorithms) {
    smash(models.emplace_back(hub::load_language_model(source)), SmashConfig().add(algorithm));
  }
  const auto race = [&](double (*measure)(const hub::LanguageModel&)) {
    std::vector<std::function<double()>> contenders;
    contenders.reserve(models.size());
    for (const auto& model : models)
      contenders.emplace_back([&model, measure] { return measure(model); });
    return interleave(contenders, kRounds);
  };
  const std::vector<Standing> decode = race(seconds_a_decoded_token);
  const std::vector<Standing> prefill = race(seconds_a_prompt_token);
  std::cout << fmt::format(
      "\n{}: {} threads; medians of {} rounds.\n\n"
      "| Weights | Decode, tokens/s | Gain | Prefill, tokens/s | Gain |\n|---|---|---|---|---|\n",
      source, at::get_num_threads(), kRounds);
  for (size_t i = 0; i < models.size(); ++i) {
    std::cout << fmt::format("| {} | {:.1f} | {:.2f}x | {:.0f} | {:.2f}x |\n",
                             i == 0 ? "float32" : algorithms[i - 1], 1 / decode[i].seconds,
                             1 / decode[i].ratio, 1 / prefill[i].seconds, 1 / prefill[i].ratio);
  }
}

}  // namespace
}  // namespace torchsmash::benchmarks

int main(int argc, char** argv) try {
  std::vector<std::string> algorithms(argv + std::min(argc, 2), argv + argc);
  if (algorithms.empty())
    algorithms = {"half", "rtn:bits=8", "rtn:format=q4_0", "rtn:bits=4",
                  "rtn:symmetric=false,include=*"};
  torchsmash::benchmarks::run(argc > 1 ? argv[1] : "HuggingFaceTB/SmolLM2-135M-Instruct",
                              algorithms);
} catch (const torchsmash::Error& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
