#include "torchsmash/pt2/rewrites.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/graph/executor.h"
#include "torchsmash/graph/op_table.h"

namespace torchsmash::pt2 {
namespace {

bool has_example_sizes(const json& meta, const at::Tensor& tensor) {
  return tensor.sizes() == c10::fmap(items_of(meta.at("sizes")), example_size);
}

/// A symbolic size that has changed, such as channels times a width, is scaled.
void update_size(json& size, int64_t now) {
  const int64_t before = example_size(size);
  if (size.contains("as_int")) {
    size["as_int"] = now;
  } else if (json& formula = size["as_expr"];
             before != now && before > 0 && !optional_member(formula, "hint").is_null()) {
    formula["expr_str"] =
        fmt::format("Mul(Rational({}, {}), {})", now, before, text_of(formula["expr_str"]));
    formula["hint"]["as_int"] = now;
  }
}

/// Makes a run of `graph` correct the metas in `source`, which is its serialized form.
void update_while_running(Graph& graph, json& source) {
  graph.on_value = [&graph, &source](ValueId id, const c10::IValue& value) {
    json& metas = source[value.isTensor() ? "tensor_values" : "sym_int_values"];
    const auto meta = metas.find(graph.names[id]);
    if (meta == metas.end()) return;
    if (value.isInt()) update_size(*meta, value.toInt());
    if (!value.isTensor() || has_example_sizes(*meta, value.toTensor())) return;
    for (int64_t axis = 0; axis < value.toTensor().dim(); ++axis) {
      update_size(meta->at("sizes").at(axis), value.toTensor().size(axis));
      update_size(meta->at("strides").at(axis), value.toTensor().stride(axis));
    }
  };
  for (size_t i = 0; i < source["nodes"].size(); ++i) {
    auto body = graph.nodes[i].bodies.begin();
    for (json& input : source["nodes"][i]["inputs"]) {
      if (input["arg"].contains("as_graph"))
        update_while_running(*body++, input["arg"]["as_graph"]["graph"]);
    }
  }
}

}  // namespace

std::optional<Document> free_depthwise_widths(const Method& method) {
  const Graph& graph = method.graph();
  std::map<ValueId, at::Tensor> held;
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    if (const std::string& name = method.held_names()[i]; !name.empty())
      held[graph.inputs[i]] = method.tensors().at(name).tensor;
  }
  Document document = method.document();
  json::array_t nodes = std::exchange(document.nodes(), {});
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    const Operand* groups = node.operand("groups");
    const std::vector<WeightArgument>& weights = op_info(node.op).weights;
    const auto weight = groups != nullptr && !weights.empty()
                            ? held.find(node.operands[1].value.value_or(SIZE_MAX))
                            : held.end();
    if (weight != held.end() && weight->second.dim() > 2 && weight->second.size(1) == 1 &&
        weight->second.size(0) > 1 && groups->literal == weight->second.size(0)) {
      const json size = {
          {"as_sym_int",
           {{"as_name",
             fmt::format("groups_of_{}", text_of(nodes[i]["outputs"][0]["as_tensor"]["name"]))}}}};
      document.graph()["sym_int_values"][text_of(size["as_sym_int"]["as_name"])] = {
          {"as_int", weight->second.size(0)}};
      document.nodes().push_back(
          aten_node("sym_size.int",
                    json::array({node_input("self", tensor_argument(graph.names[weight->first])),
                                 node_input("dim", {{"as_int", 0}})}),
                    size));
      for (json& input : nodes[i]["inputs"]) {
        if (input["name"] == "groups") input["arg"] = size;
      }
    }
    document.nodes().push_back(std::move(nodes[i]));
  }
  return document.nodes().size() > nodes.size() ? std::optional(std::move(document)) : std::nullopt;
}

Document add_step_cache(const Method& method, const TargetModules& targets, int64_t interval) {
  if (method.has_step_cache())
    fail("the model has a step cache already; set_step_cache_interval changes the interval");
  Document document = method.document();
  std::set<std::string> paths;
  for (const json& node : document.nodes())
    std::ranges::move(modules_of(node), std::inserter(paths, paths.end()));
  document.step_cache = {{"interval", interval},
                         {"blocks", choose_blocks({paths.begin(), paths.end()}, targets)}};
  return document;
}

void update_shapes(Document& document, const Method& method, c10::Device device) {
  const std::vector<std::string>& held = method.held_names();
  const auto is_resized = [&](const json& spec) {
    const std::string* name = held_name_of(spec);
    return name != nullptr && !has_example_sizes(document.metas().at(value_name_of(spec)),
                                                 method.tensors().at(*name).tensor);
  };
  if (std::ranges::none_of(document.input_specs(), is_resized)) return;
  Graph graph = method.graph();
  const std::vector<bool> is_written = written_inputs(graph);
  c10::Stack example = method.input_check().example(device);
  c10::Stack inputs;
  for (size_t i = 0, leaf = 0; i < held.size(); ++i) {
    inputs.push_back(held[i].empty() ? example[leaf++] : method.tensors().at(held[i]).tensor);
    if (is_written[i]) inputs[i] = inputs[i].toTensor().clone();
  }
  update_while_running(graph, document.graph());
  try {
    run_graph(graph, std::move(inputs));
  } catch (const c10::Error& error) {
    fail("the program '{}' does not run on its resized tensors: {}", method.name(),
         first_line(error));
  }
}

}  // namespace torchsmash::pt2
