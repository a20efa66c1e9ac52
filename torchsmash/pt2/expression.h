// The subset of Python's expressions in which programs state sizes and guards, and in which
// decoders are written. Nothing here runs Python.
#pragma once

#include <ATen/core/ivalue.h>

#include <string>
#include <string_view>
#include <vector>

namespace torchsmash::pt2 {

/// A literal, a name or a call. Operators are calls of the functions in Python's `operator` module,
/// `x.f(y)` and `x.f` are calls of "f" on `x`, `x[i]` calls "getitem", and `[x, y]` calls "list".
struct Expression {
  enum class Kind { kLiteral, kName, kCall };

  Kind kind = Kind::kLiteral;
  std::string name = {};  ///< It includes its module, as in "math.floor".
  c10::IValue literal = {};
  std::vector<Expression> arguments = {};
  std::string keyword = {};  ///< Set if this is a keyword argument.
  int depth = 1;

  bool calls(std::string_view function, size_t count) const {
    return kind == Kind::kCall && name == function && arguments.size() == count;
  }
};

/// Throws `Error` for anything outside the subset.
Expression parse_expression(std::string_view text);

}  // namespace torchsmash::pt2
