#include "torchsmash/graph/optimized/fusion.h"

#include <algorithm>
#include <map>

#include "torchsmash/graph/op_table.h"
#include "torchsmash/graph/optimized/chains.h"
#include "torchsmash/graph/optimized/fused_operation.h"
#include "torchsmash/graph/optimized/layouts.h"
#include "torchsmash/graph/optimized/linking.h"

namespace torchsmash {
namespace {

class Fuser {
 public:
  Fuser(const Graph& graph, const std::vector<bool>& is_held)
      : graph_(graph), flow_(graph, is_held), found_(find_chains(graph, flow_)) {
    for (const auto& [last, chain] : found_.chains) {
      if (const std::optional<LayerInput> input = layer_input_of(chain);
          input && !found_.blocks.contains(last))
        layer_readers_[*input].push_back(last);
    }
  }

  Graph result() const {
    Graph fused = {.names = graph_.names, .inputs = graph_.inputs, .outputs = graph_.outputs};
    std::map<LayerInput, ValueId> shares;
    std::optional<ValueId> last_weight;  // Of a linear layer.
    std::vector<size_t> places;  // For each of the nodes, the original one in whose place it runs.
    for (size_t i = 0; i < graph_.nodes.size(); places.resize(fused.nodes.size(), i++)) {
      if (!found_.is_taken[i]) fused.nodes.push_back(copy_of(i));
      const auto chain = found_.chains.find(i);
      if (chain == found_.chains.end()) continue;
      if (const auto block = found_.blocks.find(i); block != found_.blocks.end()) {
        if (!block->second.empty()) fused.nodes.push_back(block_node(block->second));
        continue;
      }
      Node node = fused_node(chain->second);
      if (const std::optional<LayerInput> input = shared_input_of(chain->second)) {
        const auto [share, is_first] = shares.try_emplace(*input);
        if (is_first) share->second = add_share(fused);
        add_link(node, FusedOperation::kShared, share->second);
      }
      const Node& head = graph_.nodes[chain->second[0]];
      if (kernel_of(head) == run_linear) last_weight = head.operands[weight_place(head)].value;
      if (kernel_of(head) == run_attention && last_weight)
        add_link(node, FusedOperation::kEarlierWeight, *last_weight);
      fused.nodes.push_back(std::move(node));
    }
    link_static_layers(fused, flow_, places);
    plan_lifetimes(fused);
    return fused;
  }

 private:
  /// A value, and whether the layers that read it are convolutions.
  using LayerInput = std::pair<ValueId, bool>;

  std::optional<LayerInput> layer_input_of(const Chain& chain) const {
    const Node& head = graph_.nodes[chain[0]];
    const std::optional<ValueId> input =
        is_layer(head) ? head.operands[input_place(head)].value : std::nullopt;
    if (!input) return std::nullopt;
    return LayerInput(*input, kernel_of(head) == run_convolution);
  }

  std::optional<LayerInput> shared_input_of(const Chain& chain) const {
    const std::optional<LayerInput> input = layer_input_of(chain);
    if (!input || layer_readers_.at(*input).size() < 2) return std::nullopt;
    // The first layer's own chain could end in a write to the input.
    const auto [first, last] = std::ranges::minmax(layer_readers_.at(*input));
    return flow_.is_stable(input->first, std::max<size_t>(first, 1) - 1, last) ? input
                                                                               : std::nullopt;
  }

  static ValueId add_share(Graph& graph) {
    const auto make = [](const Node&, c10::Stack& stack) {
      stack.push_back(c10::IValue::make_capsule(c10::make_intrusive<SharedQuantization>()));
    };
    const ValueId share = graph.add_value(std::string(kSharedInputOp));
    graph.nodes.push_back(
        {.op = std::string(kSharedInputOp), .run = make, .results = {{.value = share}}});
    return share;
  }

  /// Whether the node is a `contiguous` for attention alone, whose kernel takes any strides.
  bool is_needless_copy(size_t index) const {
    const Node& node = graph_.nodes[index];
    const std::optional<ValueId> result =
        is_aten(node) && node.op == "contiguous" ? free_result(graph_, flow_, index) : std::nullopt;
    const std::optional<size_t> reader = result ? flow_.only_reader(*result) : std::nullopt;
    return reader && found_.chains.contains(*reader) &&
           kernel_of(graph_.nodes[*reader]) == run_attention &&
           flow_.is_stable(*result, index, *reader);
  }

  Node copy_of(size_t index) const {
    Node node = graph_.nodes[index];
    if (free_result(graph_, flow_, index)) adapt_to_any_layout(node);
    if (is_needless_copy(index)) node.run = [](const Node&, c10::Stack& stack) { stack.resize(1); };
    return node;
  }

  Node fused_node(const Chain& chain) const {
    std::string ops;
    for (const size_t index : chain)
      ops += (ops.empty() ? "" : "+") + std::string(out_of_place(graph_.nodes[index].op));
    std::vector<Node> nodes = c10::fmap(chain, [&](size_t index) { return copy_of(index); });
    if (nodes.size() == 1 || kernel_of(nodes.back()) != run_layer_norm)
      return wrapped(std::move(nodes), ops, kernel_of(graph_.nodes[chain[0]]));
    const ValueId sum = *nodes.back().operands[0].value;
    return wrapped(std::move(nodes), ops, run_sum_and_norm,
                   flow_.readers(sum) > 1 ? std::vector{sum} : std::vector<ValueId>());
  }

  Node block_node(const std::vector<size_t>& ends) const {
    std::vector<Node> nodes =
        c10::fmap(ends, [&](size_t end) { return fused_node(found_.chains.at(end)); });
    if (kernel_of(graph_.nodes[found_.chains.at(ends[0])[0]]) == run_gate)
      return wrapped(std::move(nodes), "gated_convolution", run_gated_convolution);
    return wrapped(std::move(nodes), "convolution_block", run_convolution);
  }

  /// Returns a node whose body is `nodes`. It gives the last one's result, and then any other
  /// `results`.
  Node wrapped(std::vector<Node> nodes, std::string op, FusedKernel kernel,
               std::vector<ValueId> results = {}) const {
    results.insert(results.begin(), values_in(nodes.back().results)[0]);
    Node fused = enclosing_node(graph_, std::move(nodes), results);
    fused.op = std::move(op);
    fused.run = FusedOperation{kernel};
    return fused;
  }

  const Graph& graph_;
  Dataflow flow_;
  Chains found_;
  /// For each input of layers outside blocks, the last nodes of their chains.
  std::map<LayerInput, std::vector<size_t>> layer_readers_;
};

}  // namespace

Graph fuse_graph(const Graph& graph, const std::vector<bool>& is_held) {
  return Fuser(graph, is_held).result();
}

bool is_convolution_op(const Node& node) { return kernel_of(node) == run_convolution; }

bool is_fused(const Node& node) { return node.run.target<FusedOperation>() != nullptr; }

}  // namespace torchsmash
