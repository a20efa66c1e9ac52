#include "torchsmash/graph/optimized/chains.h"

#include <algorithm>
#include <ranges>

#include "torchsmash/graph/op_table.h"
#include "torchsmash/graph/optimized/epilogue.h"

namespace torchsmash {
namespace {

class ChainFinder {
 public:
  ChainFinder(const Graph& graph, const Dataflow& flow)
      : graph_(graph),
        flow_(flow),
        may_be_image_(graph.names.size()),
        found_{std::vector<bool>(graph.nodes.size())} {}

  Chains find() && {
    for (size_t i = 0; i < graph_.nodes.size(); ++i) {
      follow_images(graph_.nodes[i]);
      if (!found_.is_taken[i] && !add_sum_and_norm(i) && starts_chain(i)) add_chain(i);
    }
    find_blocks();
    find_gated_convolutions();
    return std::move(found_);
  }

 private:
  std::optional<ValueId> free_result(size_t index) const {
    return torchsmash::free_result(graph_, flow_, index);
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
    return !found_.is_taken[next] && free_result(next) && place != node.operands.end() &&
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
    take(chain);
  }

  /// Takes a sum that no layer's epilogue has, if a layer norm is the first to read it, perhaps
  /// after a reshape.
  bool add_sum_and_norm(size_t first) {
    const Node& head = graph_.nodes[first];
    if (out_of_place(head.op) != "add" || !may_start_epilogue(head) || !free_result(first))
      return false;
    Chain chain = {first};
    std::optional<size_t> next = flow_.only_reader(*free_result(first));
    if (next && is_aten(graph_.nodes[*next]) && is_reshape(graph_.nodes[*next]) &&
        free_result(*next) && keeps_operands(chain, *next))
      chain.push_back(*next);
    const ValueId sum = *free_result(chain.back());
    next = flow_.first_reader(sum);
    if (!next || found_.is_taken[*next] || kernel_of(graph_.nodes[*next]) != run_layer_norm ||
        !free_result(*next) || graph_.nodes[*next].operands[0].value != sum ||
        !keeps_operands(chain, *next) ||
        std::ranges::count(values_in(graph_.nodes[*next].operands), sum) > 1)
      return false;
    chain.push_back(*next);
    take(chain);
    return true;
  }

  void take(const Chain& chain) {
    for (const size_t index : chain) found_.is_taken[index] = true;
    found_.chains[chain.back()] = chain;
  }

  /// Returns the last nodes of the chains of convolutions, by their first nodes.
  std::map<size_t, size_t> convolution_ends() const {
    std::map<size_t, size_t> ends;
    for (const auto& [last, chain] : found_.chains) {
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
      found_.blocks[end] = end == block.back() ? block : std::vector<size_t>();
  }

  /// Joins each grouped convolution with the convolutions that alone feed it and read it.
  void find_blocks() {
    const std::map<size_t, size_t> ends = convolution_ends();
    std::map<size_t, size_t> feeders;  // For the end of a chain, that of the one before it.
    const auto grouped = [&](size_t end) {
      return is_grouped(graph_.nodes[found_.chains.at(end)[0]]);
    };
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
        if (found_.blocks.contains(before) || !keeps_operands(found_.chains.at(before), last))
          break;
        block.insert(block.begin(), before);
      }
      if (block.size() > 1 && !found_.blocks.contains(last)) add_block(block);
    }
  }

  void find_gated_convolutions() {
    const std::map<size_t, size_t> ends = convolution_ends();
    for (const auto& [last, chain] : found_.chains) {
      if (kernel_of(graph_.nodes[chain[0]]) != run_gate) continue;
      const std::optional<size_t> next = convolution_after(last, ends);
      if (next && !found_.blocks.contains(*next) && keeps_operands(chain, *next))
        add_block({last, *next});
    }
  }

  const Graph& graph_;
  const Dataflow& flow_;
  std::vector<bool> may_be_image_;
  Chains found_;
};

}  // namespace

Chains find_chains(const Graph& graph, const Dataflow& flow) {
  return ChainFinder(graph, flow).find();
}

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

std::optional<ValueId> free_result(const Graph& graph, const Dataflow& flow, size_t index) {
  const std::vector<Operand>& results = graph.nodes[index].results;
  const std::optional<ValueId> first = results.empty() ? std::nullopt : results[0].value;
  if (!first || flow.needs_layout(*first) || !flow.is_functional(index)) return std::nullopt;
  const auto is_read = [&](ValueId value) { return flow.readers(value) > 0; };
  return std::ranges::any_of(values_in(c10::ArrayRef(results).slice(1)), is_read) ? std::nullopt
                                                                                  : first;
}

}  // namespace torchsmash
