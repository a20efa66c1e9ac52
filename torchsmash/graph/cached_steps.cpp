#include "torchsmash/graph/cached_steps.h"

#include <algorithm>
#include <map>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/graph/executor.h"

namespace torchsmash {
namespace {

/// Both sides get a copy, since the model may change a block's output in place.
c10::IValue detached_copy(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor().detach().clone() : value;
}

/// Clears the flags of nodes that write to memory from outside the blocks, as those must still run.
void keep_side_effects(const Graph& graph, const std::vector<ValueId>& roots,
                       std::vector<bool>& is_reused) {
  std::vector<bool> is_from_block(roots.size());
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const ValueId written : values_written_by(graph.nodes[i]))
      is_reused[i] = is_reused[i] && is_from_block[roots[written]];
    for (const ValueId result : values_in(graph.nodes[i].results))
      is_from_block[result] = is_reused[i];
  }
}

/// Returns the nodes that a cache hit runs, and sets `is_needed` for the values that they read.
std::vector<Node> remaining_nodes(const Graph& graph, const std::vector<ValueId>& roots,
                                  const std::vector<bool>& is_reused,
                                  std::vector<bool>& is_needed) {
  std::vector<bool> is_memory_needed(roots.size());
  const auto need = [&](const std::vector<ValueId>& values) {
    for (const ValueId value : values) is_needed[value] = is_memory_needed[roots[value]] = true;
  };
  need(graph.inputs);
  need(values_in(graph.outputs));
  std::vector<Node> nodes;
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    const bool matters =
        std::ranges::any_of(values_in(node.results), [&](ValueId id) { return is_needed[id]; }) ||
        std::ranges::any_of(values_written_by(node),
                            [&](ValueId id) { return is_memory_needed[roots[id]]; });
    if (matters && !is_reused[i]) need(values_in(nodes.emplace_back(node).operands));
  }
  std::ranges::reverse(nodes);
  return nodes;
}

}  // namespace

std::set<std::string> choose_blocks(const std::vector<std::string>& paths,
                                    const TargetModules& targets) {
  if (paths.empty())
    fail("step_cache needs the model's blocks, and it has none; give it the model before freezing");
  if (targets.include.empty())
    fail("step_cache needs the blocks to reuse, as in step_cache:include={}",
         paths[paths.size() / 2]);
  const auto matching = [&](const std::string& glob) {
    std::vector<std::string> found = paths;
    std::erase_if(found, [&](const std::string& path) { return !matches_glob(glob, path); });
    if (found.empty())
      fail("the pattern {:?} matches no block; did you mean {:?}?", glob, nearest(glob, paths));
    return found;
  };
  std::set<std::string> chosen;
  for (const std::string& glob : targets.include)
    std::ranges::copy(matching(glob), std::inserter(chosen, chosen.end()));
  for (const std::string& glob : targets.exclude) {
    for (const std::string& path : matching(glob)) chosen.erase(path);
  }
  return chosen;
}

CachedSteps::CachedSteps(const Graph& graph, std::vector<bool> is_in_block, int64_t interval)
    : whole_{graph.names, graph.inputs, {}, graph.outputs, {}}, rest_(whole_) {
  set_interval(interval);
  const std::vector<ValueId> roots = alias_roots(graph);
  keep_side_effects(graph, roots, is_in_block);
  std::vector<bool> is_needed(roots.size());
  rest_.nodes = remaining_nodes(graph, roots, is_in_block, is_needed);

  // A value is copied late, as its block may still write to it through a view.
  std::map<ValueId, std::vector<ValueId>> waiting_by_root;
  const auto store = [&](const std::vector<ValueId>& values) {
    for (const ValueId value : values) {
      const Operand copy{.value = whole_.add_value(graph.names[value] + " (cached)")};
      whole_.nodes.push_back(
          {.op = "clone",
           .run = [](const Node&, c10::Stack& stack) { stack[0] = detached_copy(stack[0]); },
           .operands = {{.value = value}},
           .results = {copy}});
      whole_.outputs.push_back(copy);
      rest_.inputs.push_back(value);
    }
  };
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    for (const ValueId value : values_in(is_in_block[i] ? node.results : node.operands)) {
      if (is_in_block[i] && is_needed[value]) waiting_by_root[roots[value]].push_back(value);
      if (!is_in_block[i] && node.op != "sym_size")
        store(std::exchange(waiting_by_root[roots[value]], {}));
    }
    whole_.nodes.push_back(node);
  }
  for (const auto& [root, values] : waiting_by_root) store(values);
  plan_lifetimes(whole_);
  plan_lifetimes(rest_);
}

c10::Stack CachedSteps::run(c10::Stack inputs) {
  std::vector<std::vector<int64_t>> shapes;
  for (const c10::IValue& input : inputs) {
    if (input.isTensor()) shapes.push_back(input.toTensor().sizes().vec());
  }
  if (age_ > 0 && age_ < interval_ && shapes == shapes_) {
    ++age_;
    std::ranges::transform(stored_, std::back_inserter(inputs), detached_copy);
    return run_graph(rest_, std::move(inputs));
  }
  reset();
  c10::Stack outputs = run_graph(whole_, std::move(inputs));
  stored_.assign(outputs.begin() + std::ssize(rest_.outputs), outputs.end());
  outputs.resize(rest_.outputs.size());
  shapes_ = std::move(shapes);
  age_ = 1;
  return outputs;
}

void CachedSteps::reset() {
  age_ = 0;
  stored_.clear();
}

void CachedSteps::set_interval(int64_t interval) {
  if (interval < 1) fail("the interval of a step cache must be 1 or more, not {}", interval);
  interval_ = interval;
  reset();
}

}  // namespace torchsmash
