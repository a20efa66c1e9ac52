#include "torchsmash/graph/optimized/fusion.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "torchsmash/graph/op_table.h"
#include "torchsmash/graph/optimized/dataflow.h"
#include "torchsmash/graph/optimized/epilogue.h"
#include "torchsmash/graph/optimized/fused_operation.h"
#include "torchsmash/graph/optimized/layouts.h"
#include "torchsmash/graph/optimized/linking.h"

namespace torchsmash {
namespace {

FusedKernel kernel_of(const Node& node) {
  if (!is_aten(node)) return nullptr;
  const std::string& overload = node.schema->overload_name();
  if (node.op == "mean" && overload == "dim") return run_global_average;
  if (node.op == "mul" && overload == "Tensor") return run_gate;
  if (may_start_epilogue(node)) return run_elementwise;
  if (!overload.empty() && overload != "padding") return nullptr;
  if (node.op == "cat") return run_elementwise;
  if (is_among(node.op, "adaptive_avg_pool2d _adaptive_avg_pool2d")) return run_global_average;
  if (is_among(node.op, "linear addmm mm matmul")) return run_linear;
  if (is_among(node.op, "conv1d conv2d conv3d convolution _convolution _convolution_mode"))
    return run_convolution;
  if (node.op == "scaled_dot_product_attention") return run_attention;
  if (is_among(node.op, "layer_norm native_layer_norm")) return run_layer_norm;
  if (is_among(node.op, "max_pool2d max_pool2d_with_indices")) return run_max_pool;
  if (node.op == "avg_pool2d") return run_average_pool;
  return nullptr;
}

class Fuser {
 public:
  Fuser(const Graph& graph, const std::vector<bool>& is_held)
      : graph_(graph),
        flow_(graph, is_held),
        is_taken_(graph.nodes.size()),
        may_be_image_(graph.names.size()) {
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      follow_images(graph.nodes[i]);
      if (!is_taken_[i] && starts_chain(i)) add_chain(i);
    }
    find_blocks();
    find_gated_convolutions();
  }

  Graph result() const {
    Graph fused = {.names = graph_.names, .inputs = graph_.inputs, .outputs = graph_.outputs};
    std::map<ValueId, ValueId> shares;
    std::optional<ValueId> last_weight;  // Of a linear layer.
    std::vector<size_t> places;  // For each of the nodes, the original one in whose place it runs.
    for (size_t i = 0; i < graph_.nodes.size(); places.resize(fused.nodes.size(), i++)) {
      if (!is_taken_[i]) fused.nodes.push_back(copy_of(i));
      const auto chain = chains_.find(i);
      if (chain == chains_.end()) continue;
      if (const auto block = blocks_.find(i); block != blocks_.end()) {
        if (!block->second.empty()) fused.nodes.push_back(block_node(block->second));
        continue;
      }
      Node node = fused_node(chain->second);
      if (const std::optional<ValueId> input = shared_input_of(chain->second)) {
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
  /// A layer or another op with a kernel, and the nodes that follow it.
  using Chain = std::vector<size_t>;

  /// Returns the node's result, if it is free to have any layout and nothing reads any others.
  std::optional<ValueId> free_result(size_t index) const {
    const std::vector<Operand>& results = graph_.nodes[index].results;
    const std::optional<ValueId> first = results.empty() ? std::nullopt : results[0].value;
    if (!first || flow_.needs_layout(*first) || !flow_.is_functional(index)) return std::nullopt;
    const auto is_read = [&](ValueId value) { return flow_.readers(value) > 0; };
    return std::ranges::any_of(values_in(c10::ArrayRef(results).slice(1)), is_read) ? std::nullopt
                                                                                    : first;
  }

  static bool is_layer(const Node& node) {
    return kernel_of(node) == run_linear || kernel_of(node) == run_convolution;
  }

  bool reads_image(const Node& node) const {
    return std::ranges::any_of(values_in(node.operands),
                               [&](ValueId value) { return may_be_image_[value]; });
  }

  /// A convolution's result may be an image, and so may what is made of it, until it is flattened.
  void follow_images(const Node& node) {
    const bool is_image = kernel_of(node) == run_convolution ||
                          (reads_image(node) && !is_among(node.op, "flatten sym_size size"));
    for (const ValueId value : values_in(node.results)) may_be_image_[value] = is_image;
  }

  bool starts_chain(size_t index) const {
    const Node& node = graph_.nodes[index];
    if (kernel_of(node) == nullptr || !free_result(index)) return false;
    if (kernel_of(node) == run_gate || kernel_of(node) == run_global_average ||
        kernel_of(node) == run_elementwise)
      return reads_image(node);
    return !is_layer(node) || is_constant(node.operands[weight_place(node)]);
  }

  bool is_constant(const Operand& operand) const {
    return std::ranges::all_of(values_in(operand),
                               [&](ValueId value) { return flow_.is_constant(value); });
  }

  /// Whether nothing that a chain reads changes after it and before the node `later`.
  bool keeps_operands(const Chain& chain, size_t later) const {
    return std::ranges::all_of(chain, [&](size_t index) {
      return std::ranges::all_of(values_in(graph_.nodes[index].operands), [&](ValueId value) {
        return flow_.is_stable(value, chain.back(), later);
      });
    });
  }

  /// A chain runs in the place of its last node.
  bool may_extend(const Chain& chain, size_t next) const {
    const Node& node = graph_.nodes[next];
    const auto place = std::ranges::find(node.operands, free_result(chain.back()), &Operand::value);
    // Only a linear layer's outputs stay in place under these. An MLP on channels-last pixels ends
    // in a permutation, but one after a view would split heads.
    const bool permutes = node.op == "permute";
    if ((permutes || is_reshape(node)) && kernel_of(graph_.nodes[chain[0]]) != run_linear)
      return false;
    if (permutes && is_reshape(graph_.nodes[chain.back()])) return false;
    // Only a constant factor is likely to be the same at all positions.
    if (out_of_place(node.op) == "mul" &&
        std::ranges::none_of(node.operands, [&](const Operand& one) { return is_constant(one); }))
      return false;
    return !is_taken_[next] && free_result(next) && place != node.operands.end() &&
           may_join_epilogue(node, place - node.operands.begin()) && keeps_operands(chain, next);
  }

  void add_chain(size_t first) {
    constexpr size_t kMaxNodes = 8;
    Chain chain = {first};
    const Node& head = graph_.nodes[first];
    while ((is_layer(head) || kernel_of(head) == run_elementwise) && chain.size() < kMaxNodes) {
      const std::optional<size_t> next =
          flow_.only_reader(values_in(graph_.nodes[chain.back()].results)[0]);
      if (!next || !may_extend(chain, *next)) break;
      chain.push_back(*next);
    }
    for (const size_t index : chain) is_taken_[index] = true;
    if (const std::optional<ValueId> input = linear_input_of(chain))
      linear_readers_[*input].push_back(chain.back());
    chains_[chain.back()] = chain;
  }

  /// Returns the last nodes of the chains of convolutions, by their first nodes.
  std::map<size_t, size_t> convolution_ends() const {
    std::map<size_t, size_t> ends;
    for (const auto& [last, chain] : chains_) {
      if (kernel_of(graph_.nodes[chain[0]]) == run_convolution) ends[chain[0]] = last;
    }
    return ends;
  }

  /// Returns the end of the chain of a convolution that alone reads a node's result, as its image.
  std::optional<size_t> convolution_after(size_t index,
                                          const std::map<size_t, size_t>& ends) const {
    const ValueId result = values_in(graph_.nodes[index].results)[0];
    const std::optional<size_t> reader = flow_.only_reader(result);
    if (!reader || !ends.contains(*reader) || graph_.nodes[*reader].operands[0].value != result)
      return std::nullopt;
    return ends.at(*reader);
  }

  void add_block(const std::vector<size_t>& block) {
    for (const size_t end : block)
      blocks_[end] = end == block.back() ? block : std::vector<size_t>();
  }

  /// Joins each grouped convolution with the convolutions that alone feed it and read it.
  void find_blocks() {
    const std::map<size_t, size_t> ends = convolution_ends();
    std::map<size_t, size_t> feeders;  // For the end of a chain, that of the one before it.
    const auto grouped = [&](size_t end) { return is_grouped(graph_.nodes[chains_.at(end)[0]]); };
    for (const auto& [first, last] : ends) {
      const std::optional<size_t> next = convolution_after(last, ends);
      if (next && grouped(last) != grouped(*next)) feeders[*next] = last;
    }
    // From the back, so that a block takes both of its neighbours if it can.
    for (const size_t last : ends | std::views::values | std::views::reverse) {
      std::vector<size_t> block = {last};
      for (size_t most = grouped(last) ? 2 : 3;
           block.size() < most && feeders.contains(block[0]);) {
        const size_t before = feeders[block[0]];
        if (blocks_.contains(before) || !keeps_operands(chains_.at(before), last)) break;
        block.insert(block.begin(), before);
      }
      if (block.size() > 1 && !blocks_.contains(last)) add_block(block);
    }
  }

  void find_gated_convolutions() {
    const std::map<size_t, size_t> ends = convolution_ends();
    for (const auto& [last, chain] : chains_) {
      if (kernel_of(graph_.nodes[chain[0]]) != run_gate) continue;
      const std::optional<size_t> next = convolution_after(last, ends);
      if (next && !blocks_.contains(*next) && keeps_operands(chain, *next))
        add_block({last, *next});
    }
  }

  std::optional<ValueId> linear_input_of(const Chain& chain) const {
    const Node& head = graph_.nodes[chain[0]];
    return kernel_of(head) == run_linear ? head.operands[input_place(head)].value : std::nullopt;
  }

  std::optional<ValueId> shared_input_of(const Chain& chain) const {
    const std::optional<ValueId> input = linear_input_of(chain);
    if (!input || linear_readers_.at(*input).size() < 2) return std::nullopt;
    // The first layer's own chain could end in a write to the input.
    const auto [first, last] = std::ranges::minmax(linear_readers_.at(*input));
    return flow_.is_stable(*input, std::max<size_t>(first, 1) - 1, last) ? input : std::nullopt;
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
        is_aten(node) && node.op == "contiguous" ? free_result(index) : std::nullopt;
    const std::optional<size_t> reader = result ? flow_.only_reader(*result) : std::nullopt;
    return reader && chains_.contains(*reader) &&
           kernel_of(graph_.nodes[*reader]) == run_attention &&
           flow_.is_stable(*result, index, *reader);
  }

  Node copy_of(size_t index) const {
    Node node = graph_.nodes[index];
    if (free_result(index)) adapt_to_any_layout(node);
    if (is_needless_copy(index)) node.run = [](const Node&, c10::Stack& stack) { stack.resize(1); };
    return node;
  }

  Node fused_node(const Chain& chain) const {
    std::string ops;
    for (const size_t index : chain)
      ops += (ops.empty() ? "" : "+") + std::string(out_of_place(graph_.nodes[index].op));
    return wrapped(c10::fmap(chain, [&](size_t index) { return copy_of(index); }), ops,
                   kernel_of(graph_.nodes[chain[0]]));
  }

  Node block_node(const std::vector<size_t>& ends) const {
    std::vector<Node> nodes =
        c10::fmap(ends, [&](size_t end) { return fused_node(chains_.at(end)); });
    if (kernel_of(graph_.nodes[chains_.at(ends[0])[0]]) == run_gate)
      return wrapped(std::move(nodes), "gated_convolution", run_gated_convolution);
    return wrapped(std::move(nodes), "convolution_block", run_convolution);
  }

  /// Returns a node whose body is `nodes`, and whose result is the last one's.
  Node wrapped(std::vector<Node> nodes, std::string op, FusedKernel kernel) const {
    const ValueId result = values_in(nodes.back().results)[0];
    Node fused = enclosing_node(graph_, std::move(nodes), result);
    fused.op = std::move(op);
    fused.run = FusedOperation{kernel};
    return fused;
  }

  const Graph& graph_;
  Dataflow flow_;
  std::vector<bool> is_taken_;
  std::vector<bool> may_be_image_;
  std::map<size_t, Chain> chains_;  ///< By their last nodes.
  /// For the end of each chain in a block, the ends of all its chains if it is the last, or else
  /// none.
  std::map<size_t, std::vector<size_t>> blocks_;
  /// For each input of linear layers, the last nodes of their chains.
  std::map<ValueId, std::vector<size_t>> linear_readers_;
};

}  // namespace

Graph fuse_graph(const Graph& graph, const std::vector<bool>& is_held) {
  return Fuser(graph, is_held).result();
}

bool is_convolution_op(const Node& node) { return kernel_of(node) == run_convolution; }

bool is_fused(const Node& node) { return node.run.target<FusedOperation>() != nullptr; }

}  // namespace torchsmash
