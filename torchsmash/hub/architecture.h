// From a `config.json` to a module whose weights are still to be loaded.
#pragma once

#include <nlohmann/json.hpp>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/hub/causal_lm.h"

namespace torchsmash::hub {

/// An object in a `config.json`, whose errors name the setting. Null counts as absent.
class Settings {
 public:
  explicit Settings(nlohmann::json values, std::string prefix = "");

  bool has(const std::string& key) const;
  Settings section(const std::string& key) const;

  /// A positive integer.
  int64_t size(const std::string& key, std::optional<int64_t> otherwise = {}) const;
  /// A positive number.
  double number(const std::string& key, std::optional<double> otherwise = {}) const;
  bool flag(const std::string& key, bool otherwise) const;
  /// One of `supported`, and the first of them if absent.
  std::string choice(const std::string& key, const std::vector<std::string>& supported) const;
  /// Refuses any value but `supported`.
  void require(const std::string& key, const nlohmann::json& supported) const;
  /// A token id or a list of them.
  std::vector<int64_t> tokens(const std::string& key) const;

 private:
  [[noreturn]] void refuse(const std::string& key, const std::string& expected) const;

  nlohmann::json values_;
  std::string prefix_;
};

/// Touches no memory for weights.
std::shared_ptr<CausalLm> build_network(const Settings& config);

std::shared_ptr<CausalLm> build_gpt2(const Settings& config);
std::shared_ptr<CausalLm> build_llama(const Settings& config);

/// Turns states into logits, with a weight of its own or with the embedding's.
struct Head : torch::nn::Module {
  Head(const at::Tensor& embedding, bool tied)
      : weight(register_parameter("weight", tied ? embedding : at::empty_like(embedding))) {}

  at::Tensor forward(const at::Tensor& states) const { return at::linear(states, weight); }

  at::Tensor weight;
};

}  // namespace torchsmash::hub
