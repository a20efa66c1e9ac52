#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/data/tokenizer.h"
#include "torchsmash/hub/models/causal_lm.h"
#include "torchsmash/hub/models/load_options.h"
#include "torchsmash/model/model.h"

namespace torchsmash::hub {

/// A network with its tokenizer. Saving it as a `Model` also stores its config and its tokenizer.
class LanguageModel : public Model {
 public:
  CausalLm& network() const { return static_cast<CausalLm&>(module()); }
  const std::shared_ptr<const Tokenizer>& tokenizer() const { return tokenizer_; }

  /// Returns the token that starts a text when there is no prompt, if the model names one.
  std::optional<int64_t> start_token() const { return start_token_; }
  const std::vector<int64_t>& end_tokens() const { return end_tokens_; }

 private:
  friend LanguageModel load_language_model(const std::string&, const LoadOptions&);
  explicit LanguageModel(const std::shared_ptr<CausalLm>& network) : Model(network) {}

  std::shared_ptr<const Tokenizer> tokenizer_;
  std::optional<int64_t> start_token_;
  std::vector<int64_t> end_tokens_;
};

/// Loads GPT-2 or a model of the Llama family from a Hugging Face id, a folder, the safetensors
/// file in such a folder, or a file that `SmashedModel::save` wrote for one of those.
LanguageModel load_language_model(const std::string& source, const LoadOptions& options = {});

}  // namespace torchsmash::hub
