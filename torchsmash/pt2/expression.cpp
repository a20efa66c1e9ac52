#include "torchsmash/pt2/expression.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

#include "torchsmash/base/fail.h"

namespace torchsmash::pt2 {
namespace {

constexpr int kDeepestExpression = 200;

enum Precedence {
  kAny,
  kOr,
  kAnd,
  kNot,
  kComparison,
  kBitOr,
  kBitAnd,
  kShift,
  kSum,
  kProduct,
  kSign,
  kPower
};

struct Infix {
  std::string_view token;
  const char* function;
  Precedence precedence;
};

// A token comes before those that it starts with.
constexpr Infix kInfixes[] = {
    {"or", "or_", kOr},        {"and", "and_", kAnd},        {"==", "eq", kComparison},
    {"!=", "ne", kComparison}, {"<=", "le", kComparison},    {">=", "ge", kComparison},
    {"<<", "lshift", kShift},  {">>", "rshift", kShift},     {"<", "lt", kComparison},
    {">", "gt", kComparison},  {"|", "or_", kBitOr},         {"&", "and_", kBitAnd},
    {"+", "add", kSum},        {"-", "sub", kSum},           {"**", "pow", kPower},
    {"*", "mul", kProduct},    {"//", "floordiv", kProduct}, {"/", "truediv", kProduct},
    {"%", "mod", kProduct}};

bool is_word_character(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_';
}

class ExpressionParser {
 public:
  explicit ExpressionParser(std::string_view text) : text_(text), rest_(text) {}

  Expression parse() {
    Expression whole = conditional();
    if (!peek().empty()) refuse();
    return whole;
  }

 private:
  [[noreturn]] void refuse() const {
    fail("cannot read the expression {:?}", text_.substr(0, 200));
  }

  std::string_view peek() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \n"), rest_.size()));
    return rest_;
  }

  bool is_next(std::string_view token) {
    return peek().starts_with(token) &&
           !(is_word_character(token.back()) && rest_.size() > token.size() &&
             is_word_character(rest_[token.size()]));
  }

  bool take(std::string_view token) {
    if (!is_next(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) refuse();
  }

  std::string word() {
    const std::string_view start = peek();
    std::string found(start.begin(), std::ranges::find_if_not(start, is_word_character));
    if (found.empty()) refuse();
    rest_.remove_prefix(found.size());
    return found;
  }

  template <typename... Arguments>
  Expression call(std::string function, Arguments... arguments) const {
    Expression result{.kind = Expression::Kind::kCall, .name = std::move(function)};
    (add_argument(result, std::move(arguments)), ...);
    return result;
  }

  void add_argument(Expression& call, Expression argument) const {
    call.depth = std::max(call.depth, argument.depth + 1);
    if (call.depth > kDeepestExpression) refuse();
    call.arguments.push_back(std::move(argument));
  }

  Expression with_arguments(Expression call, std::string_view end) {
    while (!take(end)) {
      Expression argument = conditional();
      if (argument.kind == Expression::Kind::kName && take("=")) {
        const std::string keyword = argument.name;
        argument = conditional();
        argument.keyword = keyword;
      }
      add_argument(call, std::move(argument));
      if (!is_next(end)) expect(",");
    }
    return call;
  }

  Expression conditional() {
    Expression first = operation(kAny);
    if (!take("if")) return first;
    Expression condition = operation(kAny);
    expect("else");
    if (++nesting_ > kDeepestExpression) refuse();
    Expression otherwise = conditional();
    --nesting_;
    return call("sym_ite", std::move(condition), std::move(first), std::move(otherwise));
  }

  /// Parses operators that bind more tightly than `outer`.
  Expression operation(int outer) {
    if (++nesting_ > kDeepestExpression) refuse();
    Expression left = take("not") ? call("sym_not", operation(kNot))
                      : take("-") ? call("neg", operation(kSign))
                                  : postfix(atom());
    for (bool has_compared = false;;) {
      const Infix* infix =
          std::ranges::find_if(kInfixes, [&](const Infix& one) { return is_next(one.token); });
      if (infix == std::end(kInfixes) || infix->precedence <= outer) break;
      // Python gives a chain such as `a < b < c` another meaning.
      if (infix->precedence == kComparison && std::exchange(has_compared, true)) refuse();
      expect(infix->token);
      Expression right = operation(infix->precedence == kPower ? kSign : infix->precedence);
      left = call(infix->function, std::move(left), std::move(right));
    }
    --nesting_;
    return left;
  }

  Expression postfix(Expression base) {
    while (true) {
      if (take(".")) {
        base = call(word(), std::move(base));
        if (take("(")) base = with_arguments(std::move(base), ")");
      } else if (take("[")) {
        base = with_arguments(call("getitem", std::move(base)), "]");
      } else {
        return base;
      }
    }
  }

  Expression number() {
    const char* const begin = std::to_address(rest_.begin());
    const char* const end = begin + rest_.size();
    int64_t whole = 0;
    double real = 0;
    const auto as_whole = std::from_chars(begin, end, whole);
    const auto as_real = std::from_chars(begin, end, real);
    const bool is_whole = as_whole.ptr == as_real.ptr;
    if ((is_whole ? as_whole.ec : as_real.ec) != std::errc()) refuse();
    rest_ = {as_real.ptr, end};
    return {.literal = is_whole ? c10::IValue(whole) : c10::IValue(real)};
  }

  Expression atom() {
    if (take("(")) {
      Expression inner = conditional();
      expect(")");
      return inner;
    }
    if (take("[")) return with_arguments(call("list"), "]");
    if (is_next("'") || is_next("\"")) {
      const size_t end = rest_.find(rest_[0], 1);
      if (end == std::string_view::npos) refuse();
      const std::string text(rest_.substr(1, end - 1));
      rest_.remove_prefix(end + 1);
      return {.literal = text};
    }
    if (!rest_.empty() && rest_[0] >= '0' && rest_[0] <= '9') return number();
    std::string name = word();
    if ((name == "torch" || name == "math" || name == "self") && take(".")) name += '.' + word();
    if (name == "True" || name == "False") return {.literal = name == "True"};
    if (name == "inf" || name == "math.inf") return {.literal = HUGE_VAL};
    if (take("(")) return with_arguments(call(name), ")");
    return {.kind = Expression::Kind::kName, .name = name};
  }

  std::string_view text_;
  std::string_view rest_;
  int nesting_ = 0;
};

}  // namespace

Expression parse_expression(std::string_view text) { return ExpressionParser(text).parse(); }

}  // namespace torchsmash::pt2
