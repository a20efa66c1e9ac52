#include "torchsmash/data/data_module.h"

#include <ATen/ATen.h>

#include <span>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/fnv1a.h"

namespace torchsmash {
namespace {

/// Tells whether two runs scored the same text.
std::string hash_of(std::span<const int64_t> tokens) {
  return fmt::format("{:016x}", fnv1a(tokens));
}

/// Tokenizes enough of `text` to give at least `wanted` tokens, or else all of it.
std::vector<int64_t> encode_start(std::string_view text, const Tokenizer& tokenizer,
                                  std::optional<int64_t> wanted) {
  constexpr int64_t kSpareTokens = 256;  // A cut changes the tokens just before it.
  for (int64_t bytes = 1 << 16; wanted && *wanted < std::ssize(text); bytes *= 4) {
    const size_t cut = text.find_first_of(" \n", std::max(bytes, *wanted));
    if (cut == text.npos) break;
    std::vector<int64_t> tokens = tokenizer.encode(text.substr(0, cut));
    if (std::ssize(tokens) - kSpareTokens >= *wanted) return tokens;
  }
  return tokenizer.encode(text);
}

void check_inputs(const Batch& batch, std::string_view what, int64_t index) {
  if (batch.inputs.empty() || !batch.inputs[0].defined()) fail("{} {} has no input", what, index);
}

/// Copies the inputs, and applies the processor if there is one.
Batch prepared(Batch batch, const Processor* processor) {
  for (at::Tensor& input : batch.inputs) {
    if (input.defined()) input = input.clone();
  }
  if (processor != nullptr) batch.inputs = processor->process(batch.inputs);
  return batch;
}

Batch prepared_sample(Batch sample, const Processor* processor) {
  for (at::Tensor& input : sample.inputs) {
    if (input.defined()) input = input.unsqueeze(0);
  }
  sample = prepared(std::move(sample), processor);
  for (at::Tensor& input : sample.inputs) {
    if (input.defined()) input = input.squeeze(0);
  }
  return sample;
}

}  // namespace

DataModule::DataModule(int64_t size, Reader read, nlohmann::json protocol)
    : size_(size),
      read_(std::make_shared<Reader>(std::move(read))),
      protocol_(std::move(protocol)) {
  if (!protocol_.is_object()) fail("the data's protocol must be a JSON object");
}

DataModule::DataModule(std::vector<Batch> batches, nlohmann::json protocol) {
  const int64_t count = std::ssize(batches);
  for (int64_t i = 0; i < count; ++i) check_inputs(batches[i], "batch", i);
  *this = from_callback(
      count, [all = std::move(batches)](int64_t i) { return all[i]; }, std::move(protocol));
}

DataModule DataModule::from_callback(int64_t batches, std::function<Batch(int64_t)> read,
                                     nlohmann::json protocol) {
  if (batches < 0 || !read) fail("the data needs a function, and a count that is not negative");
  const auto reader = [read = std::move(read)](int64_t index, const Processor* processor) {
    Batch batch = read(index);
    check_inputs(batch, "batch", index);
    return prepared(std::move(batch), processor);
  };
  return {batches, reader, std::move(protocol)};
}

DataModule DataModule::from_samples(int64_t samples, std::function<Batch(int64_t)> read,
                                    int64_t batch_size, Collate collate, nlohmann::json protocol) {
  if (batch_size < 1) fail("the batch size must be at least 1, not {}", batch_size);
  if (samples < 1 || !read) fail("the data has no samples, or does not know how many");
  const auto reader = [=, read = std::move(read), collate = std::move(collate)](
                          int64_t index, const Processor* processor) {
    std::vector<Batch> parts;
    for (int64_t i = index * batch_size; i < samples && std::ssize(parts) < batch_size; ++i) {
      Batch sample = read(i);
      check_inputs(sample, "sample", i);
      parts.push_back(prepared_sample(std::move(sample), processor));
    }
    Batch batch = collate.apply(parts);
    check_inputs(batch, "batch", index);
    return batch;
  };
  DataModule data((samples - 1) / batch_size + 1, reader, std::move(protocol));
  data.protocol_.update({{"samples", samples}, {"batch_size", batch_size}});
  return data;
}

DataModule DataModule::from_splits(const DataModule& train, const DataModule& validation,
                                   const DataModule& test) {
  if (test.empty()) fail("the test set is empty");
  const auto named = [](const DataModule& set, const char* name) {
    DataModule result = set.test();
    result.protocol_["split"] = name;
    return result;
  };
  DataModule result = named(test, "test");
  result.others_ = std::make_shared<const std::vector<DataModule>>(
      std::vector{named(train, "train"), named(validation, "validation")});
  return result;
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
  return from_tokens(encode_start(text, tokenizer, options.max_tokens), options);
}

Batch DataModule::batch(int64_t index) const {
  if (index < 0 || index >= size()) fail("there is no batch {} among {}", index, size());
  return (*read_)(index, processor_.get());
}

DataModule DataModule::test() const {
  DataModule alone = *this;
  alone.others_ = nullptr;
  return alone;
}

DataModule DataModule::for_calibration() const {
  if (!validation().empty()) return validation();
  return train().empty() ? *this : train();
}

void DataModule::change_others(const std::function<DataModule(const DataModule&)>& change) {
  if (others_ == nullptr) return;
  others_ = std::make_shared<const std::vector<DataModule>>(
      std::vector{change(train()), change(validation())});
}

DataModule DataModule::spread(int64_t batches) const {
  if (batches < 1) fail("at least 1 batch must stay, not {}", batches);
  DataModule result = *this;
  result.change_others([&](const DataModule& set) { return set.spread(batches); });
  if (batches >= size_) return result;
  result.size_ = batches;
  result.read_ = std::make_shared<Reader>(
      [read = read_, all = size_, batches](int64_t index, const Processor* processor) {
        return (*read)(index * all / batches, processor);
      });
  result.protocol_["batches"] = fmt::format("{} of {}, evenly spread", batches, size_);
  return result;
}

DataModule DataModule::ignoring_label(int64_t label) const {
  DataModule result = *this;
  result.change_others([&](const DataModule& set) { return set.ignoring_label(label); });
  result.read_ =
      std::make_shared<Reader>([read = read_, label](int64_t index, const Processor* processor) {
        Batch batch = (*read)(index, processor);
        if (!batch.labels.defined() || batch.labels.is_floating_point())
          fail("only integer labels can be ignored, and the data has none");
        const at::Tensor labels = batch.labels.to(at::kLong);
        batch.labels = labels.masked_fill(labels.eq(label), kIgnoredLabel);
        return batch;
      });
  result.protocol_["ignored_label"] = label;
  return result;
}

DataModule DataModule::with_processor(std::shared_ptr<const Processor> processor) const {
  DataModule processed = *this;
  processed.change_others([&](const DataModule& set) { return set.with_processor(processor); });
  processed.processor_ = std::move(processor);
  return processed;
}

}  // namespace torchsmash
