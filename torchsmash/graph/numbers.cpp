#include "torchsmash/graph/numbers.h"

#include <c10/util/generic_math.h>

#include <cmath>
#include <map>

#include "torchsmash/base/fail.h"

namespace torchsmash {
namespace {

using c10::IValue;
using Numbers = c10::ArrayRef<IValue>;

bool is_whole(const IValue& number) { return number.isInt() || number.isBool(); }

int64_t whole_of(const IValue& number) {
  if (!is_whole(number)) fail("a size is computed from {}, not from an int", number.tagKind());
  return number.isInt() ? number.toInt() : static_cast<int64_t>(number.toBool());
}

double real_of(const IValue& number) {
  return number.isDouble() ? number.toDouble() : static_cast<double>(whole_of(number));
}

[[noreturn]] void fail_overflow() { fail("arithmetic on sizes overflows"); }

int64_t truncated(double value) {
  if (std::isnan(value) || std::abs(value) >= 0x1p63) fail_overflow();
  return static_cast<int64_t>(value);
}

int64_t checked_sum(int64_t a, int64_t b) {
  if (__builtin_add_overflow(a, b, &a)) fail_overflow();
  return a;
}

int64_t checked_difference(int64_t a, int64_t b) {
  if (__builtin_sub_overflow(a, b, &a)) fail_overflow();
  return a;
}

int64_t checked_product(int64_t a, int64_t b) {
  if (__builtin_mul_overflow(a, b, &a)) fail_overflow();
  return a;
}

template <typename Number>
Number divisor(Number b) {
  if (b == 0) fail("arithmetic on sizes divides by zero");
  return b;
}

int64_t floor_quotient(int64_t a, int64_t b) {
  return b == -1 ? checked_product(a, b) : c10::div_floor_integer(a, divisor(b));
}

double real_floor_quotient(double a, double b) { return c10::div_floor_floating(a, divisor(b)); }

int64_t floor_remainder(int64_t a, int64_t b) {
  return checked_difference(a, checked_product(b, floor_quotient(a, b)));
}

IValue whole_power(int64_t base, int64_t exponent) {
  const double rough = std::pow(static_cast<double>(base), static_cast<double>(exponent));
  if (exponent < 0) return rough;
  if (base >= -1 && base <= 1) return truncated(rough);
  int64_t power = 1;
  for (int64_t i = 0; i < exponent; ++i) power = checked_product(power, base);
  return power;
}

void expect_count(Numbers numbers, size_t count) {
  if (numbers.size() != count)
    fail("a function of sizes takes {} arguments, not {}", count, numbers.size());
}

template <typename Function>
NumberFunction unary(Function function) {
  return [=](Numbers numbers) {
    expect_count(numbers, 1);
    return IValue(function(numbers[0]));
  };
}

/// Folds one or more numbers from the left. A step works on ints unless it meets a float.
template <typename OnWhole, typename OnReal>
NumberFunction folding(OnWhole on_whole, OnReal on_real) {
  return [=](Numbers numbers) {
    if (numbers.empty()) expect_count(numbers, 2);
    IValue result = numbers[0];
    for (const IValue& next : numbers.slice(1)) {
      result = is_whole(result) && is_whole(next)
                   ? IValue(on_whole(whole_of(result), whole_of(next)))
                   : IValue(on_real(real_of(result), real_of(next)));
    }
    return result;
  };
}

template <typename Function>
NumberFunction folding(Function function) {
  return folding(function, function);
}

template <typename Function>
NumberFunction bitwise(Function function) {
  return [=](Numbers numbers) {
    expect_count(numbers, 2);
    const int64_t result = function(whole_of(numbers[0]), whole_of(numbers[1]));
    return numbers[0].isBool() && numbers[1].isBool() ? IValue(result != 0) : IValue(result);
  };
}

NumberFunction rounding(double (*round)(double)) {
  return unary(
      [=](const IValue& x) { return is_whole(x) ? whole_of(x) : truncated(round(real_of(x))); });
}

IValue negated(const IValue& x) {
  return is_whole(x) ? IValue(checked_product(whole_of(x), -1)) : IValue(-real_of(x));
}

std::map<std::string_view, NumberFunction> make_number_functions() {
  const auto shift = [](int64_t bits) { return whole_of(whole_power(2, bits)); };
  return {{"add", folding(checked_sum, std::plus())},
          {"sub", folding(checked_difference, std::minus())},
          {"mul", folding(checked_product, std::multiplies())},
          {"truediv", folding([](auto a, auto b) { return real_of(a) / divisor(real_of(b)); })},
          {"floordiv", folding(floor_quotient, real_floor_quotient)},
          {"mod", folding(floor_remainder,
                          [](double a, double b) { return a - b * real_floor_quotient(a, b); })},
          {"pow", folding(whole_power, [](double a, double b) { return std::pow(a, b); })},
          {"min", folding([](auto a, auto b) { return std::min(a, b); })},
          {"max", folding([](auto a, auto b) { return std::max(a, b); })},
          {"eq", folding(std::equal_to())},
          {"ne", folding(std::not_equal_to())},
          {"lt", folding(std::less())},
          {"le", folding(std::less_equal())},
          {"gt", folding(std::greater())},
          {"ge", folding(std::greater_equal())},
          {"and_", bitwise(std::bit_and())},
          {"or_", bitwise(std::bit_or())},
          {"lshift", bitwise([=](int64_t a, int64_t b) { return checked_product(a, shift(b)); })},
          {"rshift", bitwise([=](int64_t a, int64_t b) { return floor_quotient(a, shift(b)); })},
          {"neg", unary(negated)},
          {"pos", unary([](const IValue& x) { return x; })},
          {"abs", unary([](const IValue& x) { return real_of(x) < 0 ? negated(x) : x; })},
          {"not", unary([](const IValue& x) { return real_of(x) == 0; })},
          {"float", unary(real_of)},
          {"sqrt", unary([](const IValue& x) { return std::sqrt(real_of(x)); })},
          {"log2", unary([](const IValue& x) { return std::log2(real_of(x)); })},
          {"int", rounding([](double x) { return x; })},
          {"trunc", rounding([](double x) { return x; })},
          {"floor", rounding([](double x) { return std::floor(x); })},
          {"ceil", rounding([](double x) { return std::ceil(x); })},
          {"round", rounding([](double x) { return std::nearbyint(x); })},
          {"ite", [](Numbers numbers) {
             expect_count(numbers, 3);
             return numbers[real_of(numbers[0]) != 0 ? 1 : 2];
           }}};
}

}  // namespace

const NumberFunction* find_number_function(std::string_view name) {
  static const std::map<std::string_view, NumberFunction> functions = make_number_functions();
  for (const std::string_view prefix : {"_operator.", "math.", "torch.", "_", "sym_"}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  const auto found = functions.find(name);
  return found == functions.end() ? nullptr : &found->second;
}

bool is_true(const IValue& value) {
  return value.isTensor() ? value.toTensor().is_nonzero() : real_of(value) != 0;
}

}  // namespace torchsmash
