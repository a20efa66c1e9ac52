#include "torchsmash/pt2/size_formula.h"

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/graph/numbers.h"

namespace torchsmash::pt2 {
namespace {

/// The call that stands for an input, whose index is its `literal`.
constexpr const char* kInputCall = "<input>";

std::string python_name(const std::string& function) {
  static const std::map<std::string, std::string> from_sympy = {
      {"Integer", "pos"},       {"Add", "add"},           {"Mul", "mul"},
      {"Rational", "truediv"},  {"Pow", "pow"},           {"PowByNatural", "pow"},
      {"FloorDiv", "floordiv"}, {"CleanDiv", "floordiv"}, {"Mod", "mod"},
      {"PythonMod", "mod"},     {"Max", "max"},           {"Min", "min"}};
  const auto found = from_sympy.find(function);
  return found == from_sympy.end() ? function : found->second;
}

/// Returns the keys of `L['x'][0]`, or nothing for any other expression.
std::optional<std::vector<std::string>> input_keys(const Expression& expression) {
  if (expression.kind == Expression::Kind::kName && expression.name == "L")
    return std::vector<std::string>();
  if (!expression.calls("getitem", 2)) return std::nullopt;
  auto keys = input_keys(expression.arguments[0]);
  const c10::IValue& key = expression.arguments[1].literal;
  if (!keys || !(key.isString() || key.isInt())) return std::nullopt;
  keys->push_back(key.isString() ? key.toStringRef() : std::to_string(key.toInt()));
  return keys;
}

/// Guards name an input as the module's own `forward` did, which may take `*args` and `**kwargs`.
size_t find_input(const std::vector<std::string>& keys, const std::vector<std::string>& paths) {
  const std::string path = fmt::to_string(fmt::join(keys, "."));
  std::vector<std::string> candidates = {path};
  if (keys.size() > 1) {
    const std::string rest = path.substr(keys[0].size() + 1);
    candidates.insert(candidates.end(), {keys[0] + '_' + rest, rest});
  }
  for (size_t i = 0; i < paths.size(); ++i) {
    if (path == fmt::format("flat_args.{}", i)) return i;
  }
  for (const std::string& candidate : candidates) {
    const auto found = std::ranges::find(paths, candidate);
    if (found != paths.end()) return found - paths.begin();
  }
  fail("there is no input {:?}", path);
}

/// Whether it is as in `x.size()[0]` or `x.stride()[0]`.
bool asks_for_axis(const Expression& expression) {
  if (!expression.calls("getitem", 2) || !expression.arguments[1].literal.isInt()) return false;
  const Expression& list = expression.arguments[0];
  return list.calls("size", 1) || list.calls("shape", 1) || list.calls("stride", 1);
}

c10::IValue value_of(const Expression& expression, const Symbols& symbols,
                     c10::ArrayRef<c10::IValue> inputs) {
  const auto evaluated = [&](const Expression& part) { return value_of(part, symbols, inputs); };
  const std::vector<Expression>& arguments = expression.arguments;
  if (expression.kind == Expression::Kind::kLiteral) return expression.literal;
  if (expression.kind == Expression::Kind::kName) return symbols.at(expression.name);
  if (expression.name == kInputCall) return inputs[expression.literal.toInt()];
  if (asks_for_axis(expression)) {
    const c10::IValue input = evaluated(arguments[0].arguments[0]);
    const int64_t axis = arguments[1].literal.toInt();
    if (!input.isTensor() || axis >= input.toTensor().dim())
      fail("a guard asks for an axis that its input lacks");
    return arguments[0].name == "stride" ? input.toTensor().stride(axis)
                                         : input.toTensor().size(axis);
  }
  // As in Python, the other side is not evaluated, as it may divide by zero.
  if (expression.calls("sym_ite", 3))
    return evaluated(arguments[is_true(evaluated(arguments[0])) ? 1 : 2]);
  if (expression.calls("and_", 2) || expression.calls("or_", 2)) {
    c10::IValue first = evaluated(arguments[0]);
    if (first.isBool() && first.toBool() == (expression.name == "or_")) return first;
    return (*find_number_function(expression.name))({first, evaluated(arguments[1])});
  }
  return (*find_number_function(expression.name))(c10::fmap(arguments, evaluated));
}

}  // namespace

SizeFormula SizeFormula::of_size(std::string_view text) { return of_guard(text, {}); }

SizeFormula SizeFormula::of_guard(std::string_view text,
                                  const std::vector<std::string>& input_paths) {
  SizeFormula formula;
  formula.expression_ = formula.resolve(parse_expression(text), input_paths);
  return formula;
}

Expression SizeFormula::resolve(Expression expression,
                                const std::vector<std::string>& input_paths) {
  std::vector<Expression>& arguments = expression.arguments;
  if (const auto keys = input_keys(expression)) {
    const size_t input = *inputs_.insert(find_input(*keys, input_paths)).first;
    return {.kind = Expression::Kind::kCall,
            .name = kInputCall,
            .literal = static_cast<int64_t>(input)};
  }
  if (expression.kind == Expression::Kind::kLiteral) return expression;
  if (expression.name == "Symbol" && !arguments.empty() && arguments[0].literal.isString()) {
    return {.kind = Expression::Kind::kName,
            .name = *symbols_.insert(arguments[0].literal.toStringRef()).first};
  }
  if (asks_for_axis(expression)) {
    Expression& tensor = arguments[0].arguments[0];
    tensor = resolve(std::move(tensor), input_paths);
    return expression;
  }
  expression.name = python_name(expression.name);
  if (expression.kind == Expression::Kind::kName ||
      find_number_function(expression.name) == nullptr)
    fail("there is no function {:?} of sizes", expression.name);
  for (Expression& argument : arguments) argument = resolve(std::move(argument), input_paths);
  return expression;
}

c10::IValue SizeFormula::evaluate(const Symbols& symbols, c10::ArrayRef<c10::IValue> inputs) const {
  return value_of(expression_, symbols, inputs);
}

}  // namespace torchsmash::pt2
