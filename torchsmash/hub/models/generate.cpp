#include "torchsmash/hub/models/generate.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/models/text_generator.h"

namespace torchsmash::hub {
namespace {

int64_t start_token_of(const LanguageModel& model) {
  if (!model.start_token()) fail("{} names no start token, so it needs some text", model.name());
  return *model.start_token();
}

}  // namespace

Generation generate(const LanguageModel& model, std::string_view prompt,
                    const GenerateOptions& options) {
  const Tokenizer& tokenizer = *model.tokenizer();
  std::vector<int64_t> ids = tokenizer.prefix();
  std::ranges::copy(tokenizer.encode(prompt), std::back_inserter(ids));
  if (ids.empty()) ids.push_back(start_token_of(model));
  return TextGenerator(model).generate(ids, model.end_tokens(), options,
                                       /*starts_new_text=*/prompt.empty());
}

DataModule sample_text(const LanguageModel& model, const SampleOptions& options) {
  if (options.sequences < 1 || options.length < 2) {
    fail("cannot sample {} sequences of {} tokens; at least 1 of 2 is needed", options.sequences,
         options.length);
  }
  const int64_t length = std::min(options.length, model.network().context_length());
  at::Generator generator = at::detail::createCPUGenerator(options.seed);
  const Autoregressive::Step step = model.network().start_sequence();
  std::vector<at::Tensor> columns = {
      at::full({options.sequences, 1}, start_token_of(model), at::kLong)};
  while (std::ssize(columns) < length) {
    columns.push_back(
        sample_tokens(model, step(columns.back()), {.temperature = 1}, {}, generator));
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
