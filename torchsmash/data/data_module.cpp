#include "torchsmash/data/data_module.h"

#include <ATen/ATen.h>

#include <span>

#include "torchsmash/fail.h"
#include "torchsmash/io/text.h"

namespace torchsmash {
namespace {

/// FNV-1a over whole tokens: enough to tell whether two runs scored the same text.
std::string hash_of(std::span<const int64_t> tokens) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const uint64_t token : tokens) hash = (hash ^ token) * 0x100000001B3;
  return fmt::format("{:016x}", hash);
}

}  // namespace

DataModule::DataModule(std::vector<Batch> batches, nlohmann::json protocol)
    : batches_(std::make_shared<std::vector<Batch>>(std::move(batches))),
      protocol_(std::move(protocol)) {
  if (!protocol_.is_object()) fail("the data's protocol must be a JSON object");
  for (size_t i = 0; i < batches_->size(); ++i) {
    const std::vector<at::Tensor>& inputs = (*batches_)[i].inputs;
    if (inputs.empty() || !inputs[0].defined()) fail("batch {} has no input", i);
  }
}

DataModule DataModule::from_tensors(const at::Tensor& inputs, const at::Tensor& labels,
                                    int64_t batch_size) {
  if (batch_size < 1) fail("the batch size must be at least 1, not {}", batch_size);
  if (!inputs.defined() || inputs.dim() == 0 || inputs.size(0) == 0)
    fail("the data has no samples");
  if (labels.defined() && (labels.dim() == 0 || labels.size(0) != inputs.size(0))) {
    fail("there are {} samples, but the labels have shape {}", inputs.size(0),
         labels.sizes().vec());
  }
  std::vector<Batch> batches;
  for (int64_t begin = 0; begin < inputs.size(0); begin += batch_size) {
    const int64_t end = std::min(inputs.size(0) - begin, batch_size) + begin;
    batches.push_back(
        {{inputs.slice(0, begin, end)}, labels.defined() ? labels.slice(0, begin, end) : labels});
  }
  return DataModule(std::move(batches), {{"samples", inputs.size(0)}});
}

DataModule DataModule::from_tokens(const std::vector<int64_t>& tokens, const TextOptions& options) {
  if (options.context < 2) fail("the context must be at least 2 tokens, not {}", options.context);
  if (options.max_tokens.value_or(2) < 2) {
    fail("max_tokens must be at least 2, not {}", *options.max_tokens);
  }
  const int64_t count = std::min(std::ssize(tokens), options.max_tokens.value_or(INT64_MAX));
  if (count < 2) fail("the text has {} tokens; at least 2 are needed", count);
  const std::span used(tokens.data(), count);
  std::vector<Batch> batches;
  const at::Tensor all = at::tensor(at::IntArrayRef(used.data(), used.size())).unsqueeze(0);
  for (const at::Tensor& window : all.split(std::min(options.context, count), 1)) {
    if (window.size(1) < 2) break;
    batches.push_back({{window}, at::constant_pad_nd(window.slice(1, 1), {0, 1}, kIgnoredLabel)});
  }
  return DataModule(std::move(batches), {{"tokens", count},
                                         {"window", options.context},
                                         {"stride", options.context},
                                         {"start_token", "none"},
                                         {"data_hash", hash_of(used)}});
}

DataModule DataModule::from_text(std::string_view text, const Tokenizer& tokenizer,
                                 const TextOptions& options) {
  return from_tokens(tokenizer.encode(text), options);
}

DataModule DataModule::from_text_file(const std::filesystem::path& path, const Tokenizer& tokenizer,
                                      const TextOptions& options) {
  return from_text(read_text_file(path), tokenizer, options);
}

Batch DataModule::batch(int64_t index) const {
  if (index < 0 || index >= size()) fail("there is no batch {} among {}", index, size());
  Batch batch = (*batches_)[index];
  for (at::Tensor& input : batch.inputs) {
    if (input.defined()) input = input.clone();
  }
  if (processor_ != nullptr) batch.inputs = processor_->process(batch.inputs);
  return batch;
}

DataModule DataModule::spread(int64_t batches) const {
  if (batches < 1) fail("at least 1 batch must stay, not {}", batches);
  if (batches >= size()) return *this;
  std::vector<Batch> chosen;
  chosen.reserve(batches);
  for (int64_t i = 0; i < batches; ++i) chosen.push_back((*batches_)[i * size() / batches]);
  DataModule result(std::move(chosen), protocol_);
  result.protocol_["batches"] = fmt::format("{} of {}, evenly spread", batches, size());
  return result.with_processor(processor_);
}

DataModule DataModule::with_processor(std::shared_ptr<const Processor> processor) const {
  DataModule processed = *this;
  processed.processor_ = std::move(processor);
  return processed;
}

}  // namespace torchsmash
