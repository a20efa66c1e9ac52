#pragma once

#include <stdexcept>
#include <string>

namespace torchsmash {

/// The exception that the library throws. `what()` is one line that names the cause.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    kBadInput,  ///< A model, file, config or argument that cannot be used as it is.
    kSystem,    ///< A failure of disk, network or device; the same call may work later.
    kBudget,    ///< A budget or a quality gate that cannot be met.
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace torchsmash
