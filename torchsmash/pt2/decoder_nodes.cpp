// Translates the statements of `DecoderSource` to serialized nodes, so that a codec writes one
// decoder for all kinds of file. Running each op on meta tensors gives the shapes.
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/StringUtil.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/graph/numbers.h"
#include "torchsmash/graph/op_table.h"
#include "torchsmash/io/weight_entry.h"
#include "torchsmash/pt2/decoders.h"
#include "torchsmash/pt2/expression.h"
#include "torchsmash/weights/format/decoder_source.h"

namespace torchsmash::pt2 {
namespace {

/// The value of an expression.
struct Traced {
  c10::IValue value;
  json names = {};  ///< For a tensor or a list of them, how a node names it.
  std::string keyword = {};
};

/// Returns the overloads of an ATen op, in a fixed order.
std::vector<c10::OperatorHandle> overloads_of(const std::string& op) {
  static const auto all = [] {
    std::map<std::string, std::set<std::string>> overloads;
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames())
      overloads[name.name].insert(name.overload_name);
    return overloads;
  }();
  std::vector<c10::OperatorHandle> handles;
  const auto found = all.find("aten::" + op);
  if (found == all.end()) return handles;
  for (const std::string& overload : found->second) {
    if (const auto handle = c10::Dispatcher::singleton().findSchema({found->first, overload}))
      handles.push_back(*handle);
  }
  return handles;
}

/// LibTorch has no meta kernels for these ops. Returns an undefined tensor for any other.
at::Tensor result_without_kernel(const std::string& op, const c10::Stack& stack) {
  if (op == "take") return at::empty(stack[1].toTensor().sizes(), stack[0].toTensor().options());
  if (op != "floor_divide" && op != "masked_fill" && op != "masked_scatter") return {};
  return at::empty(stack[0].toTensor().sizes(), stack[0].toTensor().options());
}

class DecoderTracer {
 public:
  DecoderTracer(const CompressedWeight& weight, const DecoderNames& names, json::array_t& nodes,
                json& metas)
      : names_(names), nodes_(nodes), metas_(metas), device_(metas.at(names.result).at("device")) {
    for (const Part& part : kParts) {
      const at::Tensor& tensor = weight.*part.tensor;
      if (!tensor.defined()) continue;
      const std::string name(part.name);
      variables_["self." + name] = {
          at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kMeta)),
          tensor_argument(names.part_prefix + name)};
    }
  }

  /// Runs assignments, of which the last must call an op and gives the result.
  void run(std::string_view source) {
    for (const std::string_view line : c10::split(source, '\n')) {
      if (line.empty()) continue;
      const size_t equals = line.find(" = ");
      if (equals == std::string_view::npos) fail("the decoder's line {:?} is no assignment", line);
      variables_[std::string(line.substr(0, equals))] =
          evaluate(parse_expression(line.substr(equals + 3)));
    }
    json& name = nodes_.back()["outputs"][0]["as_tensor"]["name"];
    metas_[names_.result] = std::move(metas_[text_of(name)]);
    metas_.erase(text_of(name));
    name = names_.result;
  }

 private:
  Traced evaluate(const Expression& expression) {
    if (expression.kind == Expression::Kind::kLiteral) return {expression.literal};
    if (expression.kind == Expression::Kind::kName) {
      if (!variables_.contains(expression.name))
        fail("the decoder reads {:?}, which it lacks", expression.name);
      return variables_[expression.name];
    }
    std::vector<Traced> arguments;
    for (const Expression& argument : expression.arguments)
      arguments.emplace_back(evaluate(argument)).keyword = argument.keyword;
    const std::string& name = expression.name;
    const auto values = c10::fmap(arguments, [](const Traced& one) { return one.value; });
    const bool has_tensor = std::ranges::any_of(values, &c10::IValue::isTensor);
    if (name == "list" && !has_tensor)
      return {c10::fmap(values, [](const auto& n) { return n.toInt(); })};
    if (name == "list") {
      const auto names =
          c10::fmap(arguments, [](const Traced& one) { return one.names.at("as_tensor"); });
      return {c10::fmap(values, [](const auto& x) { return x.toTensor(); }),
              {{"as_tensors", names}}};
    }
    if (name == "device") return {c10::Device(at::kMeta)};
    if (name == "size") {
      const at::Tensor tensor = values.at(0).toTensor();
      return {values.size() == 1 ? c10::IValue(tensor.sizes()) : tensor.size(values[1].toInt())};
    }
    if (const NumberFunction* function = has_tensor ? nullptr : find_number_function(name))
      return {(*function)(values)};
    if ((name == "add" || name == "mul") && !values[0].isTensor())
      std::swap(arguments[0], arguments[1]);
    // A graph of the ATEN dialect may have no in-place op.
    return call(std::string(out_of_place(name.substr(name.find('.') + 1))), arguments);
  }

  /// Returns null unless the value suits the type.
  json serialized(const Traced& given, const c10::TypePtr& type) const {
    using c10::TypeKind;
    const c10::IValue& value = given.value;
    switch (type->kind()) {
      case TypeKind::OptionalType:
        return serialized(given, type->containedType(0));
      case TypeKind::TensorType:
        return value.isTensor() ? given.names : json();
      case TypeKind::ListType:
        if (type->containedType(0)->kind() == TypeKind::TensorType)
          return value.isTensorList() ? given.names : json();
        return value.isIntList() ? json{{"as_ints", value.toIntVector()}} : json();
      case TypeKind::NumberType:
        if (value.isDouble()) return {{"as_float", value.toDouble()}};
        [[fallthrough]];
      case TypeKind::IntType:
      case TypeKind::SymIntType:
        return value.isInt() ? json{{"as_int", value.toInt()}} : json();
      case TypeKind::ScalarTypeType:
        return value.isInt() ? json{{"as_scalar_type", code_of(value.toScalarType())}} : json();
      case TypeKind::MemoryFormatType:
        return value.isInt() ? json{{"as_memory_format", code_of(value.toMemoryFormat())}} : json();
      case TypeKind::DeviceObjType:
        return value.isDevice() ? json{{"as_device", device_}} : json();
      default:
        return {};
    }
  }

  /// Fills `stack`, and returns the node's inputs, or null if the arguments do not suit the schema.
  json bind(const c10::FunctionSchema& schema, const std::vector<Traced>& arguments,
            c10::Stack& stack) const {
    json inputs = json::array();
    for (const c10::Argument& formal : schema.arguments()) {
      const size_t place = stack.size();
      const bool is_positional = place < arguments.size() && arguments[place].keyword.empty();
      const auto given = is_positional
                             ? arguments.begin() + static_cast<ptrdiff_t>(place)
                             : std::ranges::find(arguments, formal.name(), &Traced::keyword);
      if (given == arguments.end()) {
        const std::optional<c10::IValue>& usual = formal.default_value();
        if (!usual) return {};
        stack.push_back(*usual);
        continue;
      }
      const json argument = serialized(*given, formal.real_type());
      if (argument.is_null() || (is_positional && formal.kwarg_only())) return {};
      stack.push_back(given->value);
      inputs.push_back(node_input(formal.name(), argument, is_positional ? kPositional : kKeyword));
    }
    return inputs.size() == arguments.size() ? inputs : json();
  }

  Traced call(const std::string& op, const std::vector<Traced>& arguments) {
    for (const c10::OperatorHandle& handle : overloads_of(op)) {
      c10::Stack stack;
      const json inputs = bind(handle.schema(), arguments, stack);
      if (inputs.is_null()) continue;
      at::Tensor result = result_without_kernel(op, stack);
      if (!result.defined()) {
        handle.callBoxed(stack);
        result = stack.at(0).toTensor();
      }
      const std::string name = names_.own_prefix + std::to_string(count_++);
      const std::string& overload = handle.schema().overload_name();
      nodes_.push_back(aten_node(op + '.' + (overload.empty() ? "default" : overload), inputs,
                                 tensor_argument(name)));
      metas_[name] = meta_of(result, device_);
      return {result, tensor_argument(name)};
    }
    fail("a .pt2 file cannot hold this codec's decoder, as no ATen op suits its call of {:?}", op);
  }

  const DecoderNames& names_;
  json::array_t& nodes_;
  json& metas_;
  json device_;
  std::map<std::string, Traced> variables_;
  size_t count_ = 0;
};

}  // namespace

void add_decoder_nodes(const CompressedWeight& weight, const at::Tensor& like,
                       const DecoderNames& names, json::array_t& nodes, json& metas) {
  std::string source = DecoderSource(weight, "").text();
  if (const at::MemoryFormat format = like.suggest_memory_format();
      format != at::MemoryFormat::Contiguous)
    source += fmt::format("w = w.contiguous(memory_format={})\n", static_cast<int>(format));
  source += fmt::format("w = w.to({})\n", static_cast<int>(like.scalar_type()));
  DecoderTracer(weight, names, nodes, metas).run(source);
}

}  // namespace torchsmash::pt2
