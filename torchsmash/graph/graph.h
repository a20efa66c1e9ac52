// A model's computation as a flat list of resolved ops, which depends on no file format.
#pragma once

#include <ATen/core/boxing/BoxedKernel.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace torchsmash {

/// An index into `Graph::names`. Each value is assigned once.
using ValueId = size_t;

/// An argument or a result of a node: a value, a list with values among its items, or a literal.
struct Operand {
  c10::IValue literal = {};
  std::optional<ValueId> value = {};
  std::vector<Operand> items = {};

  /// For a list, the type of its items. For a value that is a number, the type to which it is
  /// converted, if any.
  c10::TypePtr type = nullptr;

  bool is_literal() const { return !value && items.empty(); }
};

struct Node;

struct Graph {
  std::vector<std::string> names;
  std::vector<ValueId> inputs;
  std::vector<Node> nodes;
  std::vector<Operand> outputs;

  /// If set, it sees each value as it is assigned.
  std::function<void(ValueId, const c10::IValue&)> on_value;

  ValueId add_value(std::string name);
};

struct Node {
  /// Replaces the arguments, which are the whole stack, by the results.
  using Operation = std::function<void(const Node&, c10::Stack&)>;

  std::string op = {};  ///< The name without namespace or overload, such as "linear" or "cond".
  const c10::FunctionSchema* schema = nullptr;  ///< Null for arithmetic on sizes and control flow.
  Operation run = {};
  std::vector<Operand> operands = {};  ///< With a schema, one for each of its arguments.
  std::vector<Operand> results = {};   ///< A literal stands for a result that nothing names.

  /// The subgraphs of control flow. The inputs of each correspond to the node's last operands.
  std::vector<Graph> bodies = {};
  std::vector<ValueId> last_uses = {};  ///< The values that no later node reads.

  /// Returns the operand for the schema's argument of that name, or null.
  const Operand* operand(std::string_view name) const;
};

/// Returns the values among the operands, including those in lists.
std::vector<ValueId> values_in(c10::ArrayRef<Operand> operands);

/// Returns, for each value, the first value that may share its memory.
std::vector<ValueId> alias_roots(const Graph& graph);

/// Returns the operands' values whose memory the node may change.
std::vector<ValueId> values_written_by(const Node& node);

/// Returns, for each input, whether a call may change its memory.
std::vector<bool> written_inputs(const Graph& graph);

/// Returns, for each value, how many operands and outputs read it.
std::vector<int64_t> count_readers(const Graph& graph);

}  // namespace torchsmash
