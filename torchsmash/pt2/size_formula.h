// The formulas in which a program states which sizes it was exported for.
#pragma once

#include <map>
#include <set>

#include "torchsmash/pt2/expression.h"

namespace torchsmash::pt2 {

using Symbols = std::map<std::string, int64_t>;

/// A size in terms of symbols, or a guard in terms of the inputs.
class SizeFormula {
 public:
  /// Parses a size in sympy's notation, as in "Mul(Integer(2), Symbol('s0'))".
  static SizeFormula of_size(std::string_view text);

  /// Parses a condition in Python, as in "L['x'].size()[0] % 2 == 0". `input_paths` name the leaves
  /// of a call.
  static SizeFormula of_guard(std::string_view text, const std::vector<std::string>& input_paths);

  const std::set<std::string>& symbols() const { return symbols_; }
  const std::set<size_t>& inputs() const { return inputs_; }
  bool is_symbol() const { return expression_.kind == Expression::Kind::kName; }

  /// All of its symbols and inputs must be there.
  c10::IValue evaluate(const Symbols& symbols, c10::ArrayRef<c10::IValue> inputs = {}) const;

 private:
  Expression resolve(Expression expression, const std::vector<std::string>& input_paths);

  Expression expression_;
  std::set<std::string> symbols_;
  std::set<size_t> inputs_;
};

}  // namespace torchsmash::pt2
