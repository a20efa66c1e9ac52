// Python's arithmetic on ints, floats and bools, with which graphs compute sizes.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <string_view>

namespace torchsmash {

/// Throws `Error` for a wrong number or type of arguments, an overflow or a division by zero.
using NumberFunction = std::function<c10::IValue(c10::ArrayRef<c10::IValue>)>;

/// Looks a function up by its name in Python's `operator`, `math` or `torch` module, such as
/// "floordiv", "trunc" or "sym_max". Returns null for an unknown name.
const NumberFunction* find_number_function(std::string_view name);

/// Python's truth value of a number, or of a tensor with one element.
bool is_true(const c10::IValue& value);

}  // namespace torchsmash
