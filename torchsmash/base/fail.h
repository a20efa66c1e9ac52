#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <exception>
#include <string_view>
#include <utility>

#include "torchsmash/base/error.h"

namespace torchsmash {

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(Error::Kind::kBadInput, fmt::format(message, std::forward<Args>(args)...));
}

template <typename... Args>
[[noreturn]] void fail_system(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(Error::Kind::kSystem, fmt::format(message, std::forward<Args>(args)...));
}

template <typename... Args>
[[noreturn]] void fail_budget(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(Error::Kind::kBudget, fmt::format(message, std::forward<Args>(args)...));
}

/// Returns the error's message without the stack trace that LibTorch appends.
inline std::string_view first_line(const std::exception& error) {
  const std::string_view message = error.what();
  return message.substr(0, message.find('\n'));
}

}  // namespace torchsmash
