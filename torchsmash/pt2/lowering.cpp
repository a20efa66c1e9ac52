#include "torchsmash/pt2/lowering.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <unordered_map>

#include "torchsmash/base/fail.h"
#include "torchsmash/graph/control_flow.h"
#include "torchsmash/graph/executor.h"
#include "torchsmash/graph/numbers.h"

namespace torchsmash::pt2 {
namespace {

using c10::TypeKind;

constexpr std::string_view kOpsPrefix = "torch.ops.";
constexpr std::string_view kHigherOrderPrefix = "torch.ops.higher_order.";

double float_of(const json& value) {
  if (value == "Infinity") return HUGE_VAL;
  if (value == "-Infinity") return -HUGE_VAL;
  return value == "NaN" ? NAN : value.get<double>();
}

c10::IValue plain_literal(const std::string& tag, const json& value) {
  if (tag == "as_none") return {};
  if (tag == "as_int") return integer_of(value);
  if (tag == "as_float") return float_of(value);
  if (tag == "as_bool") return value.get<bool>();
  if (tag == "as_string") return text_of(value);
  if (tag == "as_complex")
    return c10::complex<double>(float_of(value.at("real")), float_of(value.at("imag")));
  fail("it has an argument of the kind {:?}, which torchsmash cannot run", tag);
}

/// Returns the tag of a list's items, or an empty string if `tag` is not that of a list.
std::string item_tag_of(const std::string& tag) {
  if (tag == "as_nested_tensors") return "as_tensors";
  if (tag.ends_with("_lists")) return tag.substr(0, tag.rfind('_')) + 's';
  return tag.ends_with('s') ? tag.substr(0, tag.size() - 1) : "";
}

bool wraps_union(const std::string& tag) {
  return tag == "as_optional_tensor" || tag == "as_sym_int" || tag == "as_sym_float" ||
         tag == "as_sym_bool";
}

/// Returns the type in which a boxed call takes a value of `type`.
c10::TypePtr boxed_type(const c10::TypePtr& type) {
  if (type->kind() == TypeKind::SymIntType) return c10::IntType::get();
  if (type->kind() == TypeKind::SymFloatType) return c10::FloatType::get();
  if (type->kind() == TypeKind::SymBoolType) return c10::BoolType::get();
  return type;
}

/// The tag follows the value in Python, and not the op's schema, so a number may be a tensor.
bool tag_fits(const std::string& tag, TypeKind wanted) {
  if (tag == "as_tensor") return wanted == TypeKind::TensorType;
  if (tag == "as_string") return wanted == TypeKind::StringType;
  if (tag == "as_device") return wanted == TypeKind::DeviceObjType;
  if (tag == "as_scalar_type")
    return wanted == TypeKind::ScalarTypeType || wanted == TypeKind::IntType;
  if (tag == "as_layout") return wanted == TypeKind::LayoutType;
  if (tag == "as_memory_format") return wanted == TypeKind::MemoryFormatType;
  return tag != "as_none" && (wanted == TypeKind::TensorType || wanted == TypeKind::NumberType ||
                              wanted == TypeKind::IntType || wanted == TypeKind::FloatType ||
                              wanted == TypeKind::BoolType);
}

Operand list_operand(std::vector<Operand> items, const c10::TypePtr& item_type) {
  if (!std::ranges::all_of(items, &Operand::is_literal))
    return {.items = std::move(items), .type = item_type};
  c10::impl::GenericList list(item_type);
  for (const Operand& item : items) list.push_back(item.literal);
  return {.literal = list};
}

c10::OperatorHandle find_op(const std::string& target) {
  const auto parts = c10::split(std::string_view(target).substr(kOpsPrefix.size()), '.');
  if (parts.size() != 3) fail("it calls {:?}, which is no op", target);
  const std::string name = fmt::format("{}::{}", parts[0], parts[1]);
  if (name == "aten::from_file" || name == "aten::save" || name == "debugprims::load_tensor")
    fail("it calls {}, which touches files; torchsmash runs no such op", name);
  if (parts[0].find("c10d") != std::string_view::npos || parts[0] == "symm_mem")
    fail("it calls {}, which talks to other processes; torchsmash runs no such op", name);
  const std::string overload(parts[2] == "default" ? "" : parts[2]);
  const auto op = c10::Dispatcher::singleton().findSchema({name, overload});
  if (op) return *op;
  fail("it calls the unknown op {}.{} ({})", name, parts[2],
       parts[0] == "aten" ? "it may be newer than this LibTorch"
                          : "link the library that defines it, or pass --load-library");
}

class Lowering {
 public:
  Lowering(const json& source, c10::Device device) : device_(device) {
    for (const json& input : items_of(source.at("inputs"))) {
      const Tagged given(input);
      const std::optional<ValueId> named = result_of(given.tag, given.value).value;
      graph_.inputs.push_back(named ? *named : graph_.add_value(""));
    }
    for (const json& node : items_of(source.at("nodes"))) graph_.nodes.push_back(lower(node));
    for (const json& output : items_of(source.at("outputs"))) add_flat(output, graph_.outputs);
    plan_lifetimes(graph_);
  }

  Graph take() { return std::move(graph_); }

 private:
  Operand result_of(const std::string& tag, const json& value) {
    if (wraps_union(tag)) return result_of(Tagged(value).tag, Tagged(value).value);
    if (const std::string item_tag = item_tag_of(tag); !item_tag.empty()) {
      Operand list;
      for (const json& item : items_of(value)) list.items.push_back(result_of(item_tag, item));
      return list;
    }
    if (tag != "as_tensor" && tag != "as_name") return {.literal = plain_literal(tag, value)};
    const std::string& name = text_of(tag == "as_name" ? value : value.at("name"));
    if (!ids_.emplace(name, graph_.names.size()).second)
      fail("it is damaged: {:?} is assigned twice", name);
    return {.value = graph_.add_value(name)};
  }

  /// Converts an argument that is no list.
  Operand single_operand(const std::string& tag, const json& value) const {
    if (wraps_union(tag)) return single_operand(Tagged(value).tag, Tagged(value).value);
    if (tag == "as_scalar_type") return {.literal = scalar_type_of(value)};
    if (tag == "as_memory_format") return {.literal = memory_format_of(value)};
    if (tag == "as_device") return {.literal = value.at("type") == "meta" ? at::kMeta : device_};
    if (tag == "as_layout") {
      if (value != kStridedLayout) fail("it makes a sparse tensor, which torchsmash cannot run");
      return {.literal = at::kStrided};
    }
    if (tag != "as_tensor" && tag != "as_name") return {.literal = plain_literal(tag, value)};
    const std::string& name = text_of(tag == "as_name" ? value : value.at("name"));
    const auto found = ids_.find(name);
    if (found == ids_.end()) fail("it is damaged: {:?} is read before it is assigned", name);
    return {.value = found->second};
  }

  /// Converts an argument for a schema's `formal` one, or for an item of it that has `type`.
  Operand typed_operand(const std::string& tag, const json& value, const c10::Argument& formal,
                        const c10::TypePtr& type, const std::string& target) const {
    if (wraps_union(tag))
      return typed_operand(Tagged(value).tag, Tagged(value).value, formal, type, target);
    if (type->kind() == TypeKind::OptionalType) {
      return tag == "as_none" ? Operand()
                              : typed_operand(tag, value, formal, type->containedType(0), target);
    }
    if (type->kind() == TypeKind::ListType) {
      const c10::TypePtr item_type = type->containedType(0);
      const std::string item_tag = item_tag_of(tag);
      std::vector<Operand> items;
      if (item_tag.empty()) {
        items.assign(formal.N().value_or(1), typed_operand(tag, value, formal, item_type, target));
      } else {
        for (const json& item : items_of(value))
          items.push_back(typed_operand(item_tag, item, formal, item_type, target));
      }
      return list_operand(std::move(items), boxed_type(item_type));
    }
    Operand operand = single_operand(tag, value);
    const c10::TypePtr wanted = boxed_type(type);
    if (!tag_fits(tag, wanted->kind()))
      fail("it gives {} for the argument {:?} of {}, which takes {}", tag, formal.name(), target,
           formal.real_type()->str());
    if (wanted->kind() == TypeKind::NumberType) return operand;
    if (tag == "as_name") operand.type = wanted;
    if (operand.literal.isScalar()) operand.literal = convert_number(operand.literal, *wanted);
    return operand;
  }

  /// Appends an argument, or the items of a list. Returns how many operands that made.
  size_t add_flat(const json& argument, std::vector<Operand>& operands) const {
    const auto [tag, value] = Tagged(argument);
    const std::string item_tag = item_tag_of(tag);
    if (item_tag.empty()) {
      operands.push_back(single_operand(tag, value));
      return 1;
    }
    for (const json& item : items_of(value)) operands.push_back(single_operand(item_tag, item));
    return value.size();
  }

  Node op_node(const std::string& target, const json::array_t& inputs) const {
    Node node = dispatcher_node(find_op(target));
    // It would read a packed weight's values, and it names the device of the export.
    if (node.op == "_assert_tensor_metadata")
      return {.op = node.op, .run = [](const Node&, c10::Stack&) {}};
    const std::vector<c10::Argument>& formals = node.schema->arguments();
    std::vector<const json*> given(formals.size());
    for (const json& input : inputs) {
      const std::string& name = text_of(input.at("name"));
      const std::optional<int> place = node.schema->argumentIndexWithName(name);
      if (!place) fail("it gives {} the argument {:?}, which this LibTorch lacks", target, name);
      given[*place] = &input.at("arg");
    }
    for (size_t i = 0; i < formals.size(); ++i) {
      const c10::Argument& formal = formals[i];
      if (given[i] != nullptr) {
        const auto [tag, value] = Tagged(*given[i]);
        node.operands.push_back(typed_operand(tag, value, formal, formal.real_type(), target));
      } else if (const std::optional<c10::IValue>& usual = formal.default_value()) {
        node.operands.push_back({.literal = *usual});
      } else {
        fail("it gives {} no argument {:?}", target, formal.name());
      }
    }
    return node;
  }

  Node number_node(const std::string& target, const json::array_t& inputs) const {
    const NumberFunction* function = find_number_function(target);
    if (function == nullptr)
      fail("it calls the Python function {:?}, which torchsmash cannot run", target);
    Node node{.op = target,
              .run = [function](const Node&, c10::Stack& stack) { stack = {(*function)(stack)}; }};
    for (const json& input : inputs) add_flat(input.at("arg"), node.operands);
    return node;
  }

  /// Autocast for the device of the export applies to ours. For any other it had no effect.
  std::optional<c10::DeviceType> autocast_device(const json& named, const json& body) const {
    const auto is_there = [&](const json& meta) { return meta.at("device").at("type") == named; };
    const json& metas = body.at("tensor_values");
    return std::any_of(metas.begin(), metas.end(), is_there) ? std::optional(device_.type())
                                                             : std::nullopt;
  }

  Node higher_order_node(const std::string& name, const json::array_t& inputs) const {
    Node node{.op = name};
    const auto argument = [&](size_t place) -> const json& {
      if (place >= inputs.size()) fail("it is damaged: {} lacks an argument", name);
      return inputs[place].at("arg");
    };
    const auto body = [&](size_t place) -> const json& {
      return argument(place).at("as_graph").at("graph");
    };
    const auto add_bodies = [&](size_t first, size_t count) {
      for (size_t i = first; i < first + count; ++i)
        node.bodies.push_back(lower_graph(body(i), device_));
    };
    const auto add_operands = [&](size_t place) {
      return add_flat(argument(place), node.operands);
    };
    size_t others = 0;  // The place from which all arguments are passed on unchanged.
    if (name == "wrap_with_set_grad_enabled") {
      node.run = grad_mode_operation(argument(0).at("as_bool").get<bool>());
      add_bodies(1, 1);
      others = 2;
    } else if (name == "wrap_with_autocast") {
      const auto device = autocast_device(argument(0).at("as_string"), body(4));
      const json& type = optional_member(argument(1), "as_scalar_type");
      const at::ScalarType usual = argument(0).at("as_string") == "cpu" ? at::kBFloat16 : at::kHalf;
      node.run = autocast_operation(device, type.is_null() ? usual : scalar_type_of(type),
                                    argument(2).at("as_bool").get<bool>());
      add_bodies(4, 1);
      others = 5;
    } else if (name == "cond") {
      if (add_operands(0) != 1) fail("it is damaged: cond has no predicate");
      node.run = branch_operation();
      add_bodies(1, 2);
      others = 3;
    } else if (name == "while_loop") {
      node.run = while_operation(add_operands(2));
      add_bodies(0, 2);
      others = 3;
    } else if (name == "map_impl" || name == "scan") {
      others = name == "scan" ? 3 : 2;
      const size_t carried = name == "scan" ? add_operands(1) : 0;
      node.run = scan_operation(carried, add_operands(others - 1));
      add_bodies(0, 1);
    } else {
      fail("it calls the higher-order op {:?}, which torchsmash cannot run", name);
    }
    for (size_t place = others; place < inputs.size(); ++place) add_operands(place);
    for (const Graph& inner : node.bodies) {
      if (inner.inputs.size() + (name == "cond" ? 1 : 0) != node.operands.size())
        fail("it is damaged: {} passes other values than its subgraph takes", name);
    }
    return node;
  }

  Node lower(const json& source) {
    const std::string& target = text_of(source.at("target"));
    const json::array_t& inputs = items_of(source.at("inputs"));
    Node node = target.starts_with(kHigherOrderPrefix)
                    ? higher_order_node(target.substr(kHigherOrderPrefix.size()), inputs)
                : target.starts_with(kOpsPrefix) ? op_node(target, inputs)
                                                 : number_node(target, inputs);
    for (const json& output : items_of(source.at("outputs"))) {
      Operand result = result_of(Tagged(output).tag, Tagged(output).value);
      if (node.bodies.empty() || result.items.empty()) {
        node.results.push_back(std::move(result));
      } else {
        std::ranges::move(result.items, std::back_inserter(node.results));
      }
    }
    while (!node.results.empty() && node.results.back().is_literal()) node.results.pop_back();
    return node;
  }

  c10::Device device_;
  Graph graph_;
  std::unordered_map<std::string, ValueId> ids_;
};

}  // namespace

Graph lower_graph(const json& graph, c10::Device device) { return Lowering(graph, device).take(); }

c10::IValue literal_of(const json& argument) {
  const auto [tag, value] = Tagged(argument);
  return wraps_union(tag) ? literal_of(value) : plain_literal(tag, value);
}

}  // namespace torchsmash::pt2
