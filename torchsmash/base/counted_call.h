#pragma once

#include <exception>
#include <string>
#include <string_view>

#include "torchsmash/base/attachments.h"

namespace torchsmash {

/// The attachment in which a compressed model carries its config.
inline constexpr const char* kConfigAttachment = "smash_config.json";

/// Counts its scope as one call, if telemetry is on. An exception makes it count as an error.
class CountedCall {
 public:
  /// `function` must be a literal.
  explicit CountedCall(std::string_view function, const Attachments& attachments = {});
  CountedCall(const CountedCall&) = delete;
  CountedCall& operator=(const CountedCall&) = delete;
  ~CountedCall();

  /// Takes the config from a model's attachments.
  void describe(const Attachments& attachments);

 private:
  std::string_view function_;
  std::string config_;
  bool is_on_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace torchsmash
