#include "torchsmash/graph/optimized/constant_folding.h"

#include <ATen/TensorSubclassLikeUtils.h>

#include <cstring>
#include <map>
#include <mutex>

#include "torchsmash/graph/executor.h"
#include "torchsmash/graph/optimized/dataflow.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {
namespace {

/// Whether the values are ordinary tensors or numbers, and small enough to keep.
bool are_worth_keeping(const c10::Stack& values) {
  constexpr size_t kMaxBytes = size_t{4} << 20U;
  size_t bytes = 0;
  for (const c10::IValue& value : values) {
    if (value.isScalar()) continue;
    if (!value.isTensor()) return false;
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined() || !tensor.is_cpu() || !tensor.has_storage() || tensor.is_quantized() ||
        tensor.is_conj() || tensor.is_neg() || at::isTensorSubclassLike(tensor) ||
        payload_of(tensor) != nullptr)
      return false;
    bytes += tensor.storage().nbytes();
  }
  return bytes <= kMaxBytes;
}

bool is_dense_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().is_non_overlapping_and_dense() &&
         value.toTensor().numel() > 0;
}

bool have_same_bytes(const c10::IValue& first, const c10::IValue& second) {
  const at::Tensor& a = first.toTensor();
  const at::Tensor& b = second.toTensor();
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() && a.strides() == b.strides() &&
         std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
}

/// Keeps a copy of its operands, since a version counter would miss a write through a pointer.
class FoldedConstants {
 public:
  void run(const Graph& body, c10::Stack& stack) {
    if (is_too_large_ || !are_worth_keeping(stack) ||
        !std::ranges::all_of(stack, is_dense_tensor)) {
      stack = run_graph(body, std::move(stack));
      return;
    }
    const std::scoped_lock lock(mutex_);
    if (results_.empty() || !std::ranges::equal(stack, operands_, have_same_bytes)) {
      results_.clear();
      operands_.clear();
      for (const c10::IValue& one : stack) operands_.emplace_back(one.toTensor().detach().clone());
      results_ = run_graph(body, operands_);
    }
    stack = results_;
    if (are_worth_keeping(results_)) return;
    is_too_large_ = true;
    operands_.clear();
    results_.clear();
  }

 private:
  std::mutex mutex_;
  std::atomic<bool> is_too_large_ = false;
  c10::Stack operands_;
  c10::Stack results_;
};

bool is_deterministic(const Node& node) {
  const auto op = c10::Dispatcher::singleton().findSchema(node.schema->operator_name());
  return op && !op->hasTag(at::Tag::nondeterministic_seeded);
}

/// Returns the groups' nodes, in their order, by the first node of each.
std::map<size_t, std::vector<size_t>> constant_groups(const Graph& graph,
                                                      const std::vector<bool>& is_held) {
  const Dataflow flow(graph, is_held);
  std::vector<bool> is_known(graph.names.size());
  for (size_t i = 0; i < is_held.size(); ++i) is_known[graph.inputs[i]] = is_held[i];
  const auto stays = [&](ValueId value) {
    return flow.is_private(value) && flow.is_stable(value, 0, graph.nodes.size());
  };
  std::vector<std::optional<size_t>> makers(graph.names.size());
  std::map<size_t, size_t> parents;  // A union-find forest of nodes.
  const auto first_of = [&](size_t node) {
    while (parents[node] != node) node = parents[node] = parents[parents[node]];
    return node;
  };
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    const std::vector<ValueId> operands = values_in(node.operands);
    const std::vector<ValueId> results = values_in(node.results);
    if (!is_aten(node) || results.empty() ||
        !std::ranges::all_of(operands, [&](ValueId one) { return is_known[one] && stays(one); }) ||
        !std::ranges::all_of(results, stays) || !is_deterministic(node))
      continue;
    parents[i] = i;
    for (const ValueId value : operands) {
      if (const std::optional<size_t> maker = makers[value]) {
        const std::array firsts = {first_of(*maker), first_of(i)};
        parents[std::ranges::max(firsts)] = std::ranges::min(firsts);
      }
    }
    for (const ValueId value : results) {
      is_known[value] = true;
      makers[value] = i;
    }
  }
  std::map<size_t, std::vector<size_t>> groups;
  for (const auto& [node, parent] : parents) groups[first_of(node)].push_back(node);
  return groups;
}

}  // namespace

Graph fold_constant_nodes(const Graph& graph, const std::vector<bool>& is_held) {
  const std::vector<ValueId> roots = alias_roots(graph);
  const auto computes = [&](size_t index) {
    const Node& node = graph.nodes[index];
    const ValueId result = values_in(node.results)[0];
    return roots[result] == result && node.schema->returns()[0].type() == c10::TensorType::get();
  };
  std::map<size_t, std::vector<size_t>> groups = constant_groups(graph, is_held);
  std::erase_if(groups,
                [&](const auto& group) { return std::ranges::none_of(group.second, computes); });
  std::vector<bool> is_folded(graph.nodes.size());
  std::vector<int64_t> other_readers = count_readers(graph);
  Graph folded = {.names = graph.names, .inputs = graph.inputs, .outputs = graph.outputs};
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const auto group = groups.find(i);
    if (group == groups.end()) {
      if (!is_folded[i]) folded.nodes.push_back(graph.nodes[i]);
      continue;
    }
    std::vector<Node> nodes;
    for (const size_t index : group->second) {
      is_folded[index] = true;
      nodes.push_back(graph.nodes[index]);
      for (const ValueId value : values_in(nodes.back().operands)) --other_readers[value];
    }
    std::vector<ValueId> results;
    for (const Node& node : nodes) {
      std::ranges::copy_if(values_in(node.results), std::back_inserter(results),
                           [&](ValueId value) { return other_readers[value] > 0; });
    }
    Node& node = folded.nodes.emplace_back(enclosing_node(graph, std::move(nodes), results));
    node.op = kConstantsOp;
    node.run = [kept = std::make_shared<FoldedConstants>()](const Node& self, c10::Stack& stack) {
      kept->run(self.bodies[0], stack);
    };
  }
  return folded;
}

}  // namespace torchsmash
