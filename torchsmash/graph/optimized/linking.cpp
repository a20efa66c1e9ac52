#include "torchsmash/graph/optimized/linking.h"

#include <map>

#include "torchsmash/graph/optimized/fused_operation.h"
#include "torchsmash/graph/optimized/fusion.h"

namespace torchsmash {
namespace {

FusedKernel fused_kernel_of(const Node& node) {
  const auto* operation = node.run.target<FusedOperation>();
  return operation == nullptr ? nullptr : operation->kernel;
}

bool is_convolution(const Node& node) {
  return fused_kernel_of(node) == run_convolution || fused_kernel_of(node) == run_convolution_block;
}

/// Returns the weight of the first layer in a fused convolution or block.
std::optional<ValueId> first_weight(const Node& node) {
  const Graph& body = node.bodies[0];
  const Node& first = body.nodes[0];
  const std::optional<ValueId> inner =
      fused_kernel_of(first) == nullptr ? first.operands[1].value : first_weight(first);
  const auto place = std::ranges::find(body.inputs, inner);
  return place == body.inputs.end() ? std::nullopt
                                    : node.operands[place - body.inputs.begin()].value;
}

class Linker {
 public:
  Linker(Graph& graph, const Dataflow& flow, const std::vector<size_t>& places)
      : graph_(graph), flow_(flow), places_(places), is_input_(graph.names.size()) {
    for (const ValueId input : graph.inputs) is_input_[input] = true;
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      const Node& node = graph.nodes[i];
      if (is_convolution(node) || fused_kernel_of(node) == run_max_pool)
        readers_[values_in(node.operands)[0]].push_back(i);
    }
  }

  void run() {
    std::vector<Node> nodes;
    // A link is added to its writer and to later nodes, so the earlier ones can move.
    for (size_t i = 0; i < graph_.nodes.size(); ++i) {
      const FusedKernel kernel = fused_kernel_of(graph_.nodes[i]);
      if (is_convolution(graph_.nodes[i]) || kernel == run_gate ||
          kernel == run_gated_convolution || kernel == run_max_pool || kernel == run_elementwise) {
        if (std::optional<Node> link = link_from(i)) nodes.push_back(*std::move(link));
      }
      nodes.push_back(std::move(graph_.nodes[i]));
    }
    graph_.nodes = std::move(nodes);
  }

 private:
  ValueId result_of(size_t writer) const { return values_in(graph_.nodes[writer].results)[0]; }

  /// Returns the convolutions, or the poolings, that read a node's result as it was written.
  std::vector<size_t> readers_of(size_t writer, bool pools) {
    const ValueId image = result_of(writer);
    std::vector<size_t> readers = readers_[image];
    std::erase_if(readers, [&](size_t reader) {
      const Node& node = graph_.nodes[reader];
      if (!flow_.is_stable(image, places_[writer], places_[reader])) return true;
      if (!is_convolution(node))
        return !pools || node.bodies[0].nodes[0].operand("ceil_mode")->literal != false;
      const std::optional<ValueId> weight = first_weight(node);
      return pools || !weight || !is_input_[*weight];
    });
    return readers;
  }

  bool are_all(const std::vector<size_t>& readers, size_t writer) const {
    return flow_.readers(result_of(writer)) == std::ssize(readers);
  }

  std::optional<Node> link_from(size_t writer) {
    using enum StaticLink::Readers;
    std::vector<size_t> readers = readers_of(writer, /*pools=*/false);
    std::vector<size_t> layers = readers;
    StaticLink::Readers kind = are_all(readers, writer) ? kNoOthers : kOthers;
    if (readers.empty()) {
      readers = readers_of(writer, /*pools=*/true);
      if (readers.size() != 1 || !are_all(readers, writer)) return std::nullopt;
      layers = readers_of(readers[0], /*pools=*/false);
      if (layers.empty() || !are_all(layers, readers[0])) return std::nullopt;
      kind = kPooling;
    }
    const ValueId link = graph_.add_value(std::string(kStaticLinkOp));
    add_link(graph_.nodes[writer], FusedOperation::kOutput, link);
    for (const size_t reader : readers)
      add_link(graph_.nodes[reader], FusedOperation::kInput, link);
    const auto weight_of = [&](size_t i) {
      return Operand{.value = first_weight(graph_.nodes[i])};
    };
    return StaticLink::node(c10::fmap(layers, weight_of), kind, link);
  }

  Graph& graph_;
  const Dataflow& flow_;
  const std::vector<size_t>& places_;
  std::vector<bool> is_input_;
  std::map<ValueId, std::vector<size_t>> readers_;  ///< The nodes that have it as their image.
};

}  // namespace

void link_static_layers(Graph& fused, const Dataflow& flow, const std::vector<size_t>& places) {
  Linker(fused, flow, places).run();
}

}  // namespace torchsmash
