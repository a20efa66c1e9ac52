#include "torchsmash/graph/optimized/linking.h"

#include <map>
#include <utility>

#include "torchsmash/graph/op_table.h"
#include "torchsmash/graph/optimized/fused_operation.h"
#include "torchsmash/graph/optimized/fusion.h"

namespace torchsmash {
namespace {

FusedKernel fused_kernel_of(const Node& node) {
  const auto* operation = node.run.target<FusedOperation>();
  return operation == nullptr ? nullptr : operation->kernel;
}

bool is_convolution(const Node& node) { return fused_kernel_of(node) == run_convolution; }

bool is_pooling(const Node& node) {
  return fused_kernel_of(node) == run_max_pool || fused_kernel_of(node) == run_average_pool;
}

bool writes_codes(const Node& node) {
  const FusedKernel kernel = fused_kernel_of(node);
  return is_convolution(node) || kernel == run_gate || kernel == run_gated_convolution ||
         kernel == run_elementwise || is_pooling(node);
}

/// Returns the weight of the first layer in a fused convolution or block.
std::optional<ValueId> first_weight(const Node& node) {
  const Node& first = node.bodies[0].nodes[0];
  return outer_value(
      node, fused_kernel_of(first) == nullptr ? first.operands[1].value : first_weight(first));
}

/// Returns the operands that a node adds to something, without writing to them.
std::vector<ValueId> addends_of(const Node& node) {
  if (fused_kernel_of(node) == nullptr) {
    if (out_of_place(node.op) != "add") return {};
    return values_in(node.op == "add" ? c10::ArrayRef(node.operands).slice(0, 2)
                                      : c10::ArrayRef(node.operands).slice(1, 1));
  }
  std::vector<ValueId> addends;
  for (const Node& step : node.bodies[0].nodes) {
    for (const ValueId inner : addends_of(step)) {
      if (const std::optional<ValueId> outer = outer_value(node, inner)) addends.push_back(*outer);
    }
  }
  return addends;
}

class Linker {
 public:
  Linker(Graph& graph, const Dataflow& flow, const std::vector<size_t>& places)
      : graph_(graph),
        flow_(flow),
        places_(places),
        is_input_(graph.names.size()),
        links_before_(graph.nodes.size()) {
    for (const ValueId input : graph.inputs) is_input_[input] = true;
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      const Node& node = graph.nodes[i];
      if (writes_codes(node)) writers_[result_of(i)] = i;
      if (is_convolution(node) || fused_kernel_of(node) == run_max_pool)
        readers_[values_in(node.operands)[0]].push_back(i);
      if (is_pooling(node)) skips_[values_in(node.operands)[0]].push_back(i);
      if (!is_convolution(node) && fused_kernel_of(node) != run_gated_convolution) continue;
      for (const ValueId addend : addends_of(node)) skips_[addend].push_back(i);
    }
  }

  void run() {
    for (size_t i = 0; i < graph_.nodes.size(); ++i) {
      if (writes_codes(graph_.nodes[i])) link_from(i);
    }
    std::vector<Node> nodes;
    for (size_t i = 0; i < graph_.nodes.size(); ++i) {
      std::ranges::move(links_before_[i], std::back_inserter(nodes));
      nodes.push_back(std::move(graph_.nodes[i]));
    }
    graph_.nodes = std::move(nodes);
  }

 private:
  ValueId result_of(size_t writer) const { return values_in(graph_.nodes[writer].results)[0]; }

  bool is_stable(size_t writer, size_t reader) const {
    return flow_.is_stable(result_of(writer), places_[writer], places_[reader]);
  }

  /// Returns the convolutions, or the poolings, that read a node's result as it was written.
  std::vector<size_t> readers_of(size_t writer, bool pools) {
    std::vector<size_t> readers = readers_[result_of(writer)];
    std::erase_if(readers, [&](size_t reader) {
      const Node& node = graph_.nodes[reader];
      if (!is_stable(writer, reader)) return true;
      if (!is_convolution(node)) return !pools;
      const std::optional<ValueId> weight = first_weight(node);
      return pools || !weight || !is_input_[*weight];
    });
    return readers;
  }

  bool are_all(size_t readers, size_t writer) const {
    return std::cmp_equal(flow_.readers(result_of(writer)), readers);
  }

  /// Returns the writers of a concatenation's parts, if it alone reads them and they run in its
  /// order.
  std::vector<size_t> parts_of(size_t joiner) const {
    const Node& node = graph_.nodes[joiner];
    const Node& head = node.bodies[0].nodes[0];
    if (node.op != "cat" || head.operand("dim")->literal != 1) return {};
    std::vector<size_t> parts;
    for (const Operand& item : head.operands[0].items) {
      const std::optional<ValueId> part = outer_value(node, item.value);
      const auto writer = part ? writers_.find(*part) : writers_.end();
      if (writer == writers_.end() || !are_all(1, writer->second) ||
          !is_stable(writer->second, joiner))
        return {};
      parts.push_back(writer->second);
    }
    return std::ranges::is_sorted(parts) ? parts : std::vector<size_t>();
  }

  ValueId new_link(size_t writer) {
    const ValueId link = graph_.add_value(std::string(kStaticLinkOp));
    add_link(graph_.nodes[writer], FusedOperation::kOutput, link);
    return link;
  }

  void link_parts(std::span<const size_t> parts, size_t joiner, ValueId whole) {
    std::vector<ValueId> earlier;
    for (const size_t part : parts) {
      const ValueId link = new_link(part);
      add_link(graph_.nodes[joiner], FusedOperation::kOther, link);
      links_before_[part].push_back(StaticLink::part_node(whole, earlier, link));
      earlier.push_back(result_of(part));
    }
  }

  /// Describes what reads a node's result, beside so many convolutions.
  StaticLink::Readers readers_beside(size_t layers, size_t writer) {
    const std::vector<size_t>& skips = skips_[result_of(writer)];
    return {.has_skips = !skips.empty(),
            .has_others = !are_all(layers + skips.size(), writer) ||
                          (!skips.empty() && !is_stable(writer, skips.back()))};
  }

  void link_from(size_t writer) {
    std::vector<size_t> readers = readers_of(writer, /*pools=*/false);
    std::vector<size_t> layers = readers;
    StaticLink::Readers kind = readers_beside(layers.size(), writer);
    if (readers.empty()) {
      readers = readers_of(writer, /*pools=*/true);
      if (readers.size() != 1 || !are_all(1, writer)) return;
      layers = readers_of(readers[0], /*pools=*/false);
      kind = readers_beside(layers.size(), readers[0]);
      if (layers.empty() || kind.has_others) return;
      kind.is_pooled = true;
    }
    const ValueId link = new_link(writer);
    for (const size_t reader : readers)
      add_link(graph_.nodes[reader], FusedOperation::kInput, link);
    for (const size_t skip : skips_[result_of(writer)]) {
      if (!kind.is_pooled) add_link(graph_.nodes[skip], FusedOperation::kOther, link);
    }
    const auto weight_of = [&](size_t i) {
      return Operand{.value = first_weight(graph_.nodes[i])};
    };
    const std::vector<size_t> parts = kind.has_others ? std::vector<size_t>() : parts_of(writer);
    links_before_[parts.empty() ? writer : parts[0]].push_back(
        StaticLink::node(c10::fmap(layers, weight_of), kind, link));
    link_parts(parts, writer, link);
  }

  Graph& graph_;
  const Dataflow& flow_;
  const std::vector<size_t>& places_;
  std::vector<bool> is_input_;
  std::map<ValueId, std::vector<size_t>> readers_;  ///< The nodes that have it as their image.
  std::map<ValueId, std::vector<size_t>> skips_;    ///< Its poolings, and a node for each sum.
  std::map<ValueId, size_t> writers_;               ///< The node that could write it as codes.
  std::vector<std::vector<Node>> links_before_;     ///< For each node.
};

}  // namespace

void link_static_layers(Graph& fused, const Dataflow& flow, const std::vector<size_t>& places) {
  Linker(fused, flow, places).run();
}

}  // namespace torchsmash
