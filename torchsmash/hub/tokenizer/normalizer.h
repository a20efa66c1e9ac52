#pragma once

#include <nlohmann/json_fwd.hpp>

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace torchsmash::hub {

/// Rewrites a text before it is split into words.
class Normalizer {
 public:
  explicit Normalizer(const nlohmann::json& settings);

  /// Takes and returns valid UTF-8.
  std::string apply(std::string_view text) const;

 private:
  std::vector<std::function<std::string(std::string_view)>> steps_;
};

}  // namespace torchsmash::hub
