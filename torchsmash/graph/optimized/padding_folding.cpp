#include "torchsmash/graph/optimized/padding_folding.h"

#include <ATen/ops/constant_pad_nd.h>

#include "torchsmash/graph/optimized/dataflow.h"
#include "torchsmash/graph/optimized/fusion.h"

namespace torchsmash {
namespace {

bool pads_with_zeros(const Node& node) {
  if (!is_aten(node) || !is_among(node.op, "pad constant_pad_nd") ||
      !node.schema->overload_name().empty() || values_in(node.results).empty())
    return false;
  const Operand* const mode = node.operand("mode");
  const Operand& filler = *node.operand("value");
  return (mode == nullptr || mode->literal == "constant") && filler.is_literal() &&
         (filler.literal.isNone() || filler.literal.toScalar().equal(0));
}

Node padded_convolution(const Node& padding, const Node& convolution) {
  std::vector<c10::Argument> arguments = convolution.schema->arguments();
  arguments.emplace_back(std::string(kMarginsArgument), c10::ListType::ofInts());
  const auto schema = std::make_shared<c10::FunctionSchema>(
      convolution.schema->cloneWithArguments(std::move(arguments)));
  Node node = convolution;
  node.schema = schema.get();
  node.operands[0] = padding.operands[0];
  node.operands.push_back(padding.operands[1]);
  // The operation also keeps the schema alive.
  node.run = [schema, convolution](const Node&, c10::Stack& stack) {
    stack[0] = at::constant_pad_nd(stack[0].toTensor(), stack.back().toIntVector());
    stack.pop_back();
    convolution.run(convolution, stack);
  };
  return node;
}

}  // namespace

Graph fold_padding(const Graph& graph, const std::vector<bool>& is_held) {
  if (std::ranges::none_of(graph.nodes, pads_with_zeros)) return graph;
  const Dataflow flow(graph, is_held);
  std::vector<Node> nodes = graph.nodes;
  Graph folded = {.names = graph.names, .inputs = graph.inputs, .outputs = graph.outputs};
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = nodes[i];
    const std::optional<size_t> reader =
        pads_with_zeros(node) ? flow.only_reader(values_in(node.results)[0]) : std::nullopt;
    if (reader && is_convolution_op(nodes[*reader]) &&
        nodes[*reader].operands[0].value == node.results[0].value &&
        std::ranges::all_of(values_in(node.operands),
                            [&](ValueId value) { return flow.is_stable(value, i, *reader); })) {
      nodes[*reader] = padded_convolution(node, nodes[*reader]);
    } else {
      folded.nodes.push_back(node);
    }
  }
  return folded;
}

}  // namespace torchsmash
