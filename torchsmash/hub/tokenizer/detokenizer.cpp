#include "torchsmash/hub/tokenizer/detokenizer.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/hub/tokenizer/byte_level.h"
#include "torchsmash/hub/tokenizer/pattern.h"
#include "torchsmash/hub/tokenizer/pre_tokenizer.h"
#include "torchsmash/hub/tokenizer/vocabulary.h"

namespace torchsmash::hub {
namespace {

using Tokens = Detokenizer::Tokens;
using DecoderStep = std::function<void(Tokens&)>;

DecoderStep for_each_token(std::function<std::string(std::string token, bool is_first)> change) {
  return [change = std::move(change)](Tokens& tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = change(std::move(tokens[i]), i == 0);
  };
}

void fuse(Tokens& tokens) { tokens = {fmt::format("{}", fmt::join(tokens, ""))}; }

DecoderStep word_piece_decoder(const std::string& continuation, bool cleans_up) {
  return for_each_token([=](std::string token, bool is_first) {
    if (!is_first)
      token = token.starts_with(continuation) ? token.substr(continuation.size()) : ' ' + token;
    if (!cleans_up) return token;
    for (const std::string_view spaced :
         {" .", " ?", " !", " ,", " n't", " 'm", " 's", " 've", " 're"})
      token = replaced(token, spaced, spaced.substr(1));
    return token;
  });
}

DecoderStep replacing_decoder(const nlohmann::json& step) {
  const std::string from = step.at("pattern").value("String", "");
  const std::string to = step.at("content");
  if (from.empty() || to.size() > from.size())
    fail("tokenizer.json: the decoder \"Replace\" is supported only if it shortens a String");
  return for_each_token([=](const std::string& token, bool) { return replaced(token, from, to); });
}

DecoderStep stripping_decoder(const nlohmann::json& step) {
  const std::string content = step.at("content");
  if (content.empty() || step.at("stop") != 0)
    fail("tokenizer.json: the decoder \"Strip\" is supported only at the start of a token");
  return for_each_token([content, count = count_in(step, "start", 0)](std::string token, bool) {
    for (size_t i = 0; i < count && token.starts_with(content); ++i) token.erase(0, content.size());
    return token;
  });
}

DecoderStep decoder_step(const nlohmann::json& step) {
  const std::string type = step.at("type");
  if (type == "Fuse") return fuse;
  if (type == "Replace") return replacing_decoder(step);
  if (type == "Strip") return stripping_decoder(step);
  if (type == "WordPiece") return word_piece_decoder(step.at("prefix"), step.at("cleanup"));
  if (type == "Metaspace") {
    return for_each_token([spaces = Metaspace(step)](const std::string& token, bool is_first) {
      return replaced(token, spaces.mark, is_first && spaces.scheme != "never" ? "" : " ");
    });
  }
  if (type != "ByteFallback")
    fail("tokenizer.json: the decoder {:?} is not supported{}", type,
         type == "ByteLevel" ? " after another" : "");
  return for_each_token([](const std::string& token, bool) {
    const std::optional<char> byte = fallback_byte(token);
    return byte ? std::string(1, *byte) : token;
  });
}

}  // namespace

Detokenizer::Detokenizer(const nlohmann::json& settings, bool is_byte_level) {
  const DecoderStep to_bytes =
      for_each_token([](const std::string& token, bool) { return unspell(token); });
  for (const nlohmann::json& step : steps_of(settings, "decoders"))
    steps_.push_back(steps_.empty() && step.at("type") == "ByteLevel" ? to_bytes
                                                                      : decoder_step(step));
  if (!settings.is_null()) return;
  steps_.push_back(is_byte_level ? to_bytes
                                 : for_each_token([](const std::string& token, bool is_first) {
                                     return is_first ? token : ' ' + token;
                                   }));
}

std::string Detokenizer::join(Tokens tokens) const {
  for (const auto& step : steps_) step(tokens);
  fuse(tokens);
  return tokens[0];
}

}  // namespace torchsmash::hub
