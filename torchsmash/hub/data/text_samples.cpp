// Text as the inputs of a `.pt2` or TorchScript model that carries its tokenizer.
#include <ATen/ATen.h>

#include <ranges>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/data/text_file.h"
#include "torchsmash/hub/data/data.h"
#include "torchsmash/hub/models/settings.h"
#include "torchsmash/hub/models/tokenizer_config.h"
#include "torchsmash/hub/tokenizer/frame.h"
#include "torchsmash/hub/tokenizer/tokenizer.h"
#include "torchsmash/hub/tokenizer/tokenizer_file.h"

namespace torchsmash::hub {
namespace {

constexpr const char* kTextInputsFile = "text_inputs.json";

struct TextSample {
  std::vector<std::string> texts;  ///< One text, or a pair.
  std::optional<int64_t> label;
};

TextSample sample_in(const nlohmann::json& record, const std::string& place) {
  const Settings fields(record, place);
  TextSample sample{{fields.text("text")}};
  if (fields.has("text_pair")) sample.texts.push_back(fields.text("text_pair"));
  if (fields.has("label")) sample.label = fields.integer("label");
  return sample;
}

/// In plain text each line is a sample, and a tab separates the texts of a pair.
std::vector<TextSample> read_text_samples(const std::filesystem::path& path) {
  std::vector<TextSample> samples;
  const auto plain =
      read_text_or_records(path, [&](const nlohmann::json& record, const std::string& place) {
        samples.push_back(sample_in(record, place));
        if (samples.back().label.has_value() != samples.front().label.has_value())
          fail("{} differs from the first line: either every line has a label, or none has", place);
      });
  const std::string text = plain.value_or("");
  for (const auto range : std::views::split(text, '\n')) {
    const std::string line(range.begin(), range.end());
    if (trim(line).empty()) continue;
    const size_t tab = line.find('\t');
    samples.push_back({{line.substr(0, tab)}});
    if (tab != std::string::npos) samples.back().texts.push_back(line.substr(tab + 1));
  }
  if (samples.empty()) fail("'{}' has no text", path.string());
  return samples;
}

/// Shortens the longer text of a pair first, as transformers does.
void truncate_texts(std::vector<std::vector<int64_t>>& texts, size_t room) {
  std::vector<int64_t>& longer =
      texts[texts.back().size() >= texts[0].size() ? texts.size() - 1 : 0];
  for (std::vector<int64_t>& other : texts) {
    if (&other == &longer) continue;
    other.resize(std::min(other.size(), room / 2));
    room -= other.size();
  }
  longer.resize(std::min(longer.size(), room));
}

/// Makes a model's inputs of one length from a sample.
class TextEncoder {
 public:
  TextEncoder(const Model& model, std::shared_ptr<const Tokenizer> tokenizer, int64_t length)
      : tokenizer_(std::move(tokenizer)),
        post_processor_(
            member(parse_tokenizer_file(model.attachments().at("tokenizer.json")).settings,
                   "post_processor")),
        length_(length),
        pad_token_(
            single_token(*tokenizer_, token_for(model.attachments(), "pad_token")).value_or(0)),
        roles_(model.input_names()) {
    if (model.attachments().contains(kTextInputsFile)) {
      const Settings saved(settings_in(model.attachments(), kTextInputsFile), kTextInputsFile);
      roles_ = saved.texts("inputs");
      pad_token_ = saved.integer("pad_token_id", pad_token_);
      if (saved.has("decoder_start_token_id"))
        decoder_start_ = saved.integer("decoder_start_token_id");
    }
  }

  /// A model that takes nothing but token ids is a language model.
  bool reads_windows() const { return roles_.size() == 1; }

  Batch encode(const TextSample& sample) const {
    const std::vector<FramePiece> frame = frame_of(post_processor_, sample.texts.size() > 1);
    const auto specials = std::ranges::count_if(
        frame, [](const FramePiece& piece) { return piece.token.has_value(); });
    if (specials >= length_)
      fail("{} tokens leave no room for a text beside its special tokens", length_);
    std::vector<std::vector<int64_t>> texts(sample.texts.size());
    for (size_t i = 0; i < texts.size(); ++i) texts[i] = tokenizer_->encode(sample.texts[i]);
    truncate_texts(texts, length_ - specials);
    std::vector<int64_t> ids;
    std::vector<int64_t> types;
    for (const FramePiece& piece : frame) {
      std::ranges::copy(piece.token ? std::vector{*piece.token} : texts[piece.text],
                        std::back_inserter(ids));
      types.resize(ids.size(), piece.type);
    }
    std::vector<int64_t> mask(ids.size(), 1);
    ids.resize(length_, pad_token_);
    types.resize(length_);
    mask.resize(length_);
    std::map<std::string, at::Tensor> known = {{"input_ids", at::tensor(ids)},
                                               {"attention_mask", at::tensor(mask)},
                                               {"token_type_ids", at::tensor(types)}};
    if (decoder_start_) {  // The decoder is given each text to repeat.
      std::shift_right(ids.begin(), ids.end(), 1);
      ids[0] = *decoder_start_;
      known["decoder_input_ids"] = at::tensor(ids);
    }
    Batch result{.labels =
                     sample.label ? at::scalar_tensor(*sample.label, at::kLong) : at::Tensor()};
    for (const std::string& role : roles_) {
      if (!known.contains(role))
        fail(
            "text gives input_ids, attention_mask and token_type_ids, but not the model's input "
            "{:?}; give its inputs as a safetensors file",
            role);
      result.inputs.push_back(known.at(role));
    }
    return result;
  }

 private:
  std::shared_ptr<const Tokenizer> tokenizer_;
  nlohmann::json post_processor_;
  int64_t length_;
  int64_t pad_token_;
  std::vector<std::string> roles_;  ///< What each input is, by transformers' names.
  std::optional<int64_t> decoder_start_;
};

}  // namespace

std::shared_ptr<const Tokenizer> tokenizer_of(const Model& model) {
  const Attachments& files = model.attachments();
  if (!files.contains("tokenizer.json")) return nullptr;
  const auto config = files.find("tokenizer_config.json");
  return parse_tokenizer(files.at("tokenizer.json"), config == files.end() ? "{}" : config->second);
}

int64_t max_text_length(const Model& model) {
  if (!model.attachments().contains(kTextInputsFile)) return INT64_MAX;
  return Settings(settings_in(model.attachments(), kTextInputsFile), kTextInputsFile)
      .integer("max_length", INT64_MAX);
}

DataModule load_text_for(const Model& model, const std::filesystem::path& path,
                         const DataOptions& options) {
  const std::shared_ptr<const Tokenizer> tokenizer = tokenizer_of(model);
  if (tokenizer == nullptr) fail("{} carries no tokenizer", model.name());
  const int64_t length = options.text.context;
  if (length < 2) fail("a sample needs at least 2 tokens, not {}", length);
  if (length > max_text_length(model))
    fail("{} takes at most {} tokens, not {}", model.name(), max_text_length(model), length);
  const auto encoder = std::make_shared<const TextEncoder>(model, tokenizer, length);
  const int64_t most = options.max_samples.value_or(INT64_MAX);
  if (encoder->reads_windows())
    return DataModule::from_text_file(path, *tokenizer, options.text).spread(most);
  const auto samples = std::make_shared<const std::vector<TextSample>>(read_text_samples(path));
  const int64_t count = std::ssize(*samples);
  const int64_t kept = std::min(
      {count, most, std::max<int64_t>(1, options.text.max_tokens.value_or(INT64_MAX) / length)});
  nlohmann::json protocol = {{"data", path.string()}, {"context", length}};
  if (kept < count) protocol["evenly_spread_over"] = count;
  const auto read = [=](int64_t index) {
    return encoder->encode((*samples)[index * count / kept]);
  };
  return DataModule::from_samples(kept, read, options.batch_size, "stack", std::move(protocol));
}

}  // namespace torchsmash::hub
