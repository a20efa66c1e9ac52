#include "torchsmash/pt2/input_check.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/graph/numbers.h"
#include "torchsmash/pt2/lowering.h"

namespace torchsmash::pt2 {
namespace {

using InputKind = ExpectedInput::Kind;

constexpr std::string_view kTied = ", given the other sizes";

std::string problem_with_kind(const ExpectedInput& expected, const c10::IValue& given) {
  if (expected.kind == InputKind::kConstant) {
    const bool are_numbers = given.isScalar() && expected.constant.isScalar();
    const bool is_same = are_numbers
                             ? is_true((*find_number_function("eq"))({given, expected.constant}))
                             : !given.isTensor() && given == expected.constant;
    return is_same ? "" : fmt::format("was fixed as {} by the export", c10::str(expected.constant));
  }
  if (expected.kind == InputKind::kSize) return given.isInt() ? "" : "must be an int";
  if (!given.isTensor() || !given.toTensor().defined()) return "must be a tensor";
  const at::Tensor& tensor = given.toTensor();
  if (tensor.scalar_type() != expected.type)
    return fmt::format("has the dtype {}, and was exported with {}",
                       c10::toString(tensor.scalar_type()), c10::toString(expected.type));
  if (std::cmp_equal(tensor.dim(), expected.sizes.size())) return "";
  return fmt::format("has the shape {}, and was exported with {} axes, as in {}",
                     tensor.sizes().vec(), expected.sizes.size(),
                     c10::fmap(expected.sizes, [](const auto& size) { return size.example; }));
}

/// Sets `symbol` to the least value for which an increasing formula reaches `size`.
void solve_for(const std::string& symbol, const SizeFormula& formula, int64_t size,
               Symbols& symbols) {
  constexpr int64_t kLargestSize = int64_t{1} << 40;
  const auto falls_short = [&](int64_t value) {
    symbols[symbol] = value;
    return is_true((*find_number_function("lt"))({formula.evaluate(symbols), size}));
  };
  int64_t high = 1;
  while (high < kLargestSize && falls_short(high)) high *= 2;
  int64_t low = 0;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (falls_short(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  symbols[symbol] = low;
}

}  // namespace

InputCheck::InputCheck(const json& program, const std::vector<const json*>& arguments,
                       const std::vector<std::string>& paths) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    expected_.push_back(expectation_of(program.at("graph_module").at("graph"), *arguments[i]));
    expected_.back().path = paths[i];
  }
  for (const auto& [symbol, limits] : program.at("range_constraints").items()) {
    Range& range = ranges_[symbol];
    // Export gives every size a minimum of 2, and PyTorch itself lets 0 and 1 through.
    if (const json& least = optional_member(limits, "min_val"); !least.is_null())
      range.least = integer_of(least) > 2 ? integer_of(least) : 0;
    if (const json& most = optional_member(limits, "max_val"); !most.is_null())
      range.most = integer_of(most);
  }
  for (const json& guard : optional_member(program, "guards_code")) {
    try {
      guards_.push_back({text_of(guard), SizeFormula::of_guard(text_of(guard), paths)});
      if (!guards_.back().formula.symbols().empty()) unknown_condition_ = text_of(guard);
    } catch (const Error&) {
      unknown_condition_ = text_of(guard);
    }
  }
}

ExpectedInput::Size InputCheck::size_of(const json& size) {
  ExpectedInput::Size result{.example = example_size(size)};
  if (!size.contains("as_expr")) return result;
  const std::string& text = text_of(size["as_expr"].at("expr_str"));
  try {
    result.formula = SizeFormula::of_size(text);
  } catch (const Error&) {
    unknown_condition_ = text;
  }
  return result;
}

ExpectedInput InputCheck::expectation_of(const json& graph, const json& argument) {
  const auto [tag, value] = Tagged(argument);
  if (tag == "as_sym_int" && value.contains("as_name")) {
    return {.kind = InputKind::kSize,
            .sizes = {size_of(graph.at("sym_int_values").at(text_of(value["as_name"])))}};
  }
  if (tag != "as_tensor") return {.constant = literal_of(argument)};
  const json& meta = graph.at("tensor_values").at(text_of(value.at("name")));
  return {.kind = InputKind::kTensor,
          .type = scalar_type_of(meta.at("dtype")),
          .sizes = c10::fmap(items_of(meta.at("sizes")), [&](const json& n) { return size_of(n); }),
          .format = dense_format(meta)};
}

/// Returns which sizes the export allows, unless `size` is among them.
std::string InputCheck::problem_with_size(const ExpectedInput::Size& expected, int64_t size,
                                          Symbols& symbols) const {
  if (!expected.formula || !unknown_condition_.empty())
    return size == expected.example ? "" : fmt::format("only {}", expected.example);
  const SizeFormula& formula = *expected.formula;
  std::vector<std::string> open(formula.symbols().begin(), formula.symbols().end());
  std::erase_if(open, [&](const std::string& symbol) { return symbols.contains(symbol); });
  if (open.size() > 1) return "";  // The graph asserts such relations itself.
  if (!open.empty() && formula.is_symbol()) symbols[open[0]] = size;
  if (!open.empty() && !formula.is_symbol()) solve_for(open[0], formula, size, symbols);
  const auto size_at = [&](int64_t value) {
    Symbols changed = symbols;
    changed[open[0]] = value;
    return c10::str(formula.evaluate(changed));
  };
  if (const auto range = open.empty() ? ranges_.end() : ranges_.find(open[0]);
      range != ranges_.end()) {
    const auto [least, most] = range->second;
    if (symbols[open[0]] < least) return "at least " + size_at(least);
    if (symbols[open[0]] > most) return "at most " + size_at(most);
  }
  const c10::IValue wanted = formula.evaluate(symbols);
  if (is_true((*find_number_function("eq"))({wanted, size}))) return "";
  return open.empty() ? fmt::format("only {}{}", c10::str(wanted), kTied)
                      : fmt::format("only sizes such as {} and {}", c10::str(wanted),
                                    size_at(symbols[open[0]] + 1));
}

std::string InputCheck::problem_with_sizes(const std::vector<std::vector<int64_t>>& shapes) const {
  Symbols symbols;
  // Bare symbols come first, as the other formulas are built on them.
  for (const bool takes_formulas : {false, true}) {
    for (size_t i = 0; i < shapes.size(); ++i) {
      const ExpectedInput& input = expected_[i];
      for (size_t axis = 0; axis < shapes[i].size(); ++axis) {
        const ExpectedInput::Size& size = input.sizes[axis];
        if ((size.formula && !size.formula->is_symbol()) != takes_formulas) continue;
        const std::string allowed = problem_with_size(size, shapes[i][axis], symbols);
        if (allowed.empty()) continue;
        if (input.kind == InputKind::kSize)
          return fmt::format("the input '{}' is {}, and the export allows {}", input.path,
                             shapes[i][0], allowed);
        const std::string advice =
            allowed.ends_with(kTied)
                ? "the model ties it to an axis of an earlier input, or to another of this one"
            : size.formula && !unknown_condition_.empty()
                ? fmt::format("torchsmash cannot check its condition {:.200}", unknown_condition_)
                : fmt::format(
                      "for other sizes, pass torch.export.export dynamic_shapes={{'{}': "
                      "{{{}: torch.export.Dim.AUTO}}}}, with an example size of 2 or more",
                      input.path, axis);
        return fmt::format(
            "the input '{}' has the shape {}, and along axis {} the export allows {}; {}",
            input.path, shapes[i], axis, allowed, advice);
      }
    }
  }
  return "";
}

std::string InputCheck::problem_with(c10::ArrayRef<c10::IValue> leaves) const {
  std::vector<std::vector<int64_t>> shapes(leaves.size());
  for (size_t i = 0; i < leaves.size(); ++i) {
    const ExpectedInput& input = expected_[i];
    if (const std::string problem = problem_with_kind(input, leaves[i]); !problem.empty())
      return fmt::format("the input '{}' {}", input.path, problem);
    if (input.kind == InputKind::kTensor) shapes[i] = leaves[i].toTensor().sizes().vec();
    if (input.kind == InputKind::kSize) shapes[i] = {leaves[i].toInt()};
  }
  if (std::string problem = problem_with_sizes(shapes); !problem.empty()) return problem;
  for (const auto& [text, formula] : guards_) {
    if (!formula.symbols().empty() || is_true(formula.evaluate({}, leaves))) continue;
    std::vector<std::string> named;
    for (const size_t i : formula.inputs())
      named.push_back(fmt::format("'{}' of shape {}", expected_[i].path, shapes[i]));
    return fmt::format(
        "the export assumes {:.300}, which does not hold for the input {}; the model's code "
        "depends on that, so if it takes such a size at all, export it with such an example, and "
        "with dynamic_shapes for others",
        text, fmt::join(named, " and "));
  }
  return "";
}

c10::Stack InputCheck::example(c10::Device device) const {
  return c10::fmap(expected_, [&](const ExpectedInput& input) -> c10::IValue {
    const auto sizes = c10::fmap(input.sizes, [](const auto& size) { return size.example; });
    if (input.kind == InputKind::kTensor)
      return at::ones(sizes, at::device(device).dtype(input.type));
    return input.kind == InputKind::kSize ? sizes[0] : input.constant;
  });
}

int64_t InputCheck::fitting_batch(c10::Stack leaves, int64_t samples) const {
  constexpr int64_t kMaxPadding = 16;
  const auto first = std::ranges::find_if(expected_, [](const ExpectedInput& input) {
    return input.kind == InputKind::kTensor && !input.sizes.empty();
  });
  if (first == expected_.end()) return samples;
  for (int64_t batch = samples; batch <= samples + kMaxPadding; ++batch) {
    for (c10::IValue& leaf : leaves) {
      if (!leaf.isTensor() || leaf.toTensor().dim() == 0) continue;
      std::vector<int64_t> shape = leaf.toTensor().sizes().vec();
      shape[0] = batch;
      leaf = at::empty(shape, leaf.toTensor().options().device(at::kMeta));
    }
    if (problem_with(leaves).empty()) return batch;
  }
  return std::max<int64_t>(1, first->sizes[0].example);
}

}  // namespace torchsmash::pt2
