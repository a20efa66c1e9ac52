#include "torchsmash/hub/models/generate.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/stopwatch.h"

namespace torchsmash::hub {
namespace {

/// Extends a batch of sequences one token at a time, with a random generator of its own.
class Decoder {
 public:
  Decoder(const LanguageModel& model, double temperature, uint64_t seed)
      : model_(model),
        temperature_(temperature),
        generator_(at::detail::createCPUGenerator(seed)) {}

  /// Returns the tokens [batch, 1] that follow `ids`.
  at::Tensor next(const at::Tensor& ids) {
    const c10::InferenceMode inference;
    const at::Tensor logits = step_(ids).to(at::kCPU, at::kFloat);
    const auto [best, likeliest] = logits.max(-1, /*keepdim=*/true);
    if (!std::isfinite(best.sum().item<double>()))
      fail("{} returns NaN or infinity", model_.name());
    if (temperature_ == 0) return likeliest;
    const at::Tensor cumulative = ((logits - best).to(at::kDouble) / temperature_).exp().cumsum(-1);
    const at::Tensor draw =
        at::rand(best.sizes(), generator_, at::kDouble) * cumulative.slice(-1, -1);
    return at::searchsorted(cumulative, draw);
  }

 private:
  const LanguageModel& model_;
  double temperature_;
  at::Generator generator_;
  Autoregressive::Step step_ = model_.network().start_sequence();
};

int64_t start_token_of(const LanguageModel& model) {
  if (!model.start_token()) fail("{} names no start token, so it needs some text", model.name());
  return *model.start_token();
}

}  // namespace

Generation generate(const LanguageModel& model, std::string_view prompt,
                    const GenerateOptions& options) {
  if (options.max_tokens < 1) fail("max_tokens must be at least 1, not {}", options.max_tokens);
  if (!std::isfinite(options.temperature) || options.temperature < 0) {
    fail("the temperature must be zero or more, not {}", options.temperature);
  }
  const Tokenizer& tokenizer = *model.tokenizer();
  std::vector<int64_t> ids = tokenizer.prefix();
  std::ranges::copy(tokenizer.encode(prompt), std::back_inserter(ids));
  if (ids.empty()) ids.push_back(start_token_of(model));

  Generation result{.prompt_tokens = std::ssize(ids)};
  const int64_t room = model.network().context_length() - result.prompt_tokens + 1;
  Decoder decoder(model, options.temperature, options.seed);
  const Stopwatch prefill;
  at::Tensor next = decoder.next(at::tensor(ids).unsqueeze(0));
  result.prompt_seconds = prefill.seconds();
  double decode_seconds = 0;
  for (int64_t steps = 1;; ++steps) {
    const auto token = next.item<int64_t>();
    if (options.stop_at_end_token && std::ranges::count(model.end_tokens(), token) > 0) break;
    result.tokens.push_back(token);
    const std::string piece = tokenizer.decode({&token, 1});
    result.text += piece;
    if (options.on_text) options.on_text(piece);
    if (steps == std::min(options.max_tokens, room)) break;
    const Stopwatch step;
    next = decoder.next(next);
    decode_seconds += step.seconds();
    result.tokens_per_second = static_cast<double>(steps) / decode_seconds;
  }
  return result;
}

DataModule sample_text(const LanguageModel& model, const SampleOptions& options) {
  if (options.sequences < 1 || options.length < 2) {
    fail("cannot sample {} sequences of {} tokens; at least 1 of 2 is needed", options.sequences,
         options.length);
  }
  const int64_t length = std::min(options.length, model.network().context_length());
  Decoder decoder(model, 1, options.seed);
  std::vector<at::Tensor> columns = {
      at::full({options.sequences, 1}, start_token_of(model), at::kLong)};
  while (std::ssize(columns) < length) {
    columns.push_back(decoder.next(columns.back()));
    if (options.progress) options.progress({"Sampling text", std::ssize(columns), length});
  }
  const at::Tensor all = at::cat(columns, 1).flatten();
  const auto* tokens = all.data_ptr<int64_t>();
  const DataModule windows =
      DataModule::from_tokens({tokens, tokens + all.numel()}, {.context = length});
  nlohmann::json protocol = windows.protocol();
  protocol["start_token"] = "each window";
  protocol["sampled_from"] = model.name();
  const auto read = [windows](int64_t index) { return windows.batch(index); };
  return DataModule::from_callback(windows.size(), read, std::move(protocol));
}

}  // namespace torchsmash::hub
