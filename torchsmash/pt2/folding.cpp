// The rewrites that compute weights ahead of time.
#include <ATen/ATen.h>

#include <set>

#include "torchsmash/graph/executor.h"
#include "torchsmash/pt2/rewrites.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash::pt2 {
namespace {

/// Where each value of a method comes from, and the edits that are collected for it.
class Folder {
 public:
  explicit Folder(const Method& method)
      : method_(method),
        graph_(method.graph()),
        readers_(count_readers(graph_)),
        held_(graph_.names.size()),
        producers_(graph_.names.size()),
        is_removed_(graph_.nodes.size()) {
    const std::vector<bool> is_written = written_inputs(graph_);
    for (size_t i = 0; i < graph_.inputs.size(); ++i) {
      if (!method.held_names()[i].empty() && !is_written[i])
        held_[graph_.inputs[i]] = &method.held_names()[i];
    }
    for (size_t i = 0; i < graph_.nodes.size(); ++i) {
      for (const ValueId value : values_in(graph_.nodes[i].results)) producers_[value] = i;
    }
  }

  void fold_parametrization(size_t index) {
    const Node& node = graph_.nodes[index];
    if (node.schema == nullptr ||
        (node.op != "_weight_norm" && node.op != "mul" && node.op != "div"))
      return;
    const auto original = std::ranges::find_if(node.operands, [&](const Operand& operand) {
      const std::string name = tensor_of(&operand).defined() ? '.' + name_of(operand) : "";
      return name.ends_with(".original") || name.ends_with(".original1") ||
             name.ends_with("_orig") || name.ends_with("_v");
    });
    std::set<size_t> steps;
    if (original == node.operands.end() || node.results.size() != 1 ||
        !add_static_steps(index, steps))
      return;
    std::map<ValueId, int64_t> reads;
    for (const size_t step : steps) {
      for (const ValueId value : values_in(graph_.nodes[step].operands)) ++reads[value];
    }
    const auto is_private = [&](const auto& item) { return item.second == readers_[item.first]; };
    const at::Tensor source = tensor_of(&*original);
    if (!std::ranges::all_of(reads, is_private) || source.dim() < 2 || is_packed(source)) return;

    Graph part{.names = std::vector<std::string>(graph_.names.size()), .outputs = node.results};
    c10::Stack inputs;
    for (const size_t step : steps) part.nodes.push_back(graph_.nodes[step]);
    for (const auto& [value, count] : reads) {
      if (held_[value] == nullptr) continue;
      part.inputs.push_back(value);
      inputs.emplace_back(method_.tensors().at(*held_[value]).tensor);
    }
    plan_lifetimes(part);
    const at::Tensor weight = run_graph(part, inputs)[0].toTensor().contiguous();
    if (weight.sizes() != source.sizes() || weight.dtype() != source.dtype()) return;
    for (const size_t step : steps) is_removed_[step] = true;
    for (const ValueId value : part.inputs) dropped_.insert(*held_[value]);
    added_.push_back(
        {graph_.names[values_in(node.results)[0]], name_of(*original), weight, name_of(*original)});
  }

  void fold_batch_norm(size_t index) {
    const Node& norm = graph_.nodes[index];
    const Operand* training = norm.operand("training");
    const bool is_frozen =
        norm.op == "_native_batch_norm_legit_no_training" ||
        (norm.op == "batch_norm" && training != nullptr && training->literal == false);
    if (!is_frozen || !has_one_reader(norm.operands[0]) || norm.results.empty()) return;
    const std::optional<size_t> producer = producers_[values_in(norm.operands[0])[0]];
    const std::vector<ValueId> results = values_in(norm.results);
    if (!producer || !takes_batch_norm(graph_.nodes[*producer], norm) ||
        std::any_of(results.begin() + 1, results.end(),
                    [&](ValueId id) { return readers_[id] > 0; }))
      return;
    const Node& layer = graph_.nodes[*producer];
    const auto or_else = [&](const Node& node, const char* name, double usual) {
      const at::Tensor tensor = tensor_of(node.operand(name));
      return tensor.defined() ? tensor.to(at::kDouble) : at::scalar_tensor(usual, at::kDouble);
    };
    const at::Tensor weight = tensor_of(layer.operand("weight"));
    const at::Tensor scale =
        or_else(norm, "weight", 1) /
        (or_else(norm, "running_var", 1) + norm.operand("eps")->literal.toDouble()).sqrt();
    const at::Tensor bias = (or_else(layer, "bias", 0) - or_else(norm, "running_mean", 0)) * scale +
                            or_else(norm, "bias", 0);
    if (scale.numel() != weight.size(0)) return;
    std::vector<int64_t> shape(weight.dim(), 1);
    shape[0] = -1;
    const std::string& name = name_of(*layer.operand("weight"));
    const std::string bias_name =
        name.ends_with("weight") ? name.substr(0, name.size() - 6) + "bias" : name + "_bias";
    const Operand& own_bias = *layer.operand("bias");
    if (method_.tensors().contains(bias_name) &&
        !(own_bias.value && name_of(own_bias) == bias_name))
      return;

    for (const Node* node : {&layer, &norm}) {
      for (const Operand& operand : c10::ArrayRef(node->operands).slice(1)) {
        if (tensor_of(&operand).defined() && has_one_reader(operand))
          dropped_.insert(name_of(operand));
      }
    }
    const std::string& weight_value = graph_.names[values_in(*layer.operand("weight"))[0]];
    added_.push_back(
        {weight_value, name, at::empty_like(weight).copy_(weight * scale.view(shape)), name});
    added_.push_back(
        {weight_value + "_folded_bias", bias_name, bias.to(weight.scalar_type()), name});
    biased_.push_back({*producer, index, added_.back().value});
    is_removed_[index] = true;
  }

  std::optional<Document> result() const {
    if (added_.empty()) return std::nullopt;
    Document document = method_.document();
    for (const auto& [layer, norm, bias] : biased_) {
      json& node = document.nodes()[layer];
      set_bias(node, bias);
      // The layer takes over the norm's result, and the norm leaves with the layer's.
      std::swap(node["outputs"][0], document.nodes()[norm]["outputs"][0]);
      node.erase("name");
    }
    std::map<std::string, size_t> places;
    for (const auto& [place, spec] : document.take_inputs(
             [&](const json& one) { return dropped_.contains(*held_name_of(one)); })) {
      places.emplace(*held_name_of(spec), place - places.size());
      document.tensors.erase(*held_name_of(spec));
      document.metas().erase(value_name_of(spec));
    }
    const size_t parameters = std::ranges::count_if(
        document.input_specs(), [](const json& spec) { return spec.contains("parameter"); });
    std::vector<Addition> added = added_;
    std::ranges::stable_sort(added, {}, [&](const Addition& one) { return places.at(one.source); });
    std::vector<Document::PlacedInput> inputs;
    for (const auto& [value, name, tensor, source] : added) {
      const Held& before = method_.tensors().at(source);
      tensor.set_requires_grad(before.tensor.requires_grad());
      document.tensors[name] = {.tensor = tensor, .is_parameter = true, .device = before.device};
      document.metas()[value] = meta_of(tensor, before.device);
      inputs.emplace_back(std::min(places.at(source), parameters) + inputs.size(),
                          parameter_spec(value, name));
    }
    document.insert_inputs(std::move(inputs));
    document.remove_nodes(with_stale_assertions(document));
    return document;
  }

 private:
  /// A new parameter, which takes the place of the tensor `source`.
  struct Addition {
    std::string value;
    std::string name;
    at::Tensor tensor;
    std::string source;
  };

  /// The nodes of a folded pair, and the value that is the layer's new bias.
  struct Biased {
    size_t layer;
    size_t norm;
    std::string bias;
  };

  /// Returns the removed nodes, and the assertions about values that the edited document has lost.
  std::vector<bool> with_stale_assertions(Document& document) const {
    std::set<std::string> lost;
    for (ValueId value = 0; value < graph_.names.size(); ++value) {
      const std::optional<size_t>& producer = producers_[value];
      if (held_[value] != nullptr ? dropped_.contains(*held_[value])
                                  : producer && is_removed_[*producer])
        lost.insert(graph_.names[value]);
    }
    for (const Biased& pair : biased_)
      lost.insert(graph_.names[values_in(graph_.nodes[pair.layer].results)[0]]);
    std::vector<bool> is_removed = is_removed_;
    for (size_t i = 0; i < is_removed.size(); ++i) {
      if (graph_.nodes[i].op == "_assert_tensor_metadata")
        is_removed[i] = lost.contains(
            text_of(document.nodes()[i].at("inputs").at(0).at("arg").at("as_tensor").at("name")));
    }
    return is_removed;
  }

  /// Returns the held tensor that the operand is, unless the graph writes to it.
  at::Tensor tensor_of(const Operand* operand) const {
    if (operand == nullptr || !operand->value || held_[*operand->value] == nullptr) return {};
    return method_.tensors().at(name_of(*operand)).tensor;
  }

  const std::string& name_of(const Operand& held) const { return *held_[values_in(held)[0]]; }

  bool has_one_reader(const Operand& operand) const {
    return operand.value && readers_[*operand.value] == 1;
  }

  /// Collects the nodes that lead to one, and returns whether they read only held tensors.
  bool add_static_steps(size_t index, std::set<size_t>& steps) const {
    constexpr size_t kMaxSteps = 16;  // More are the model's own work.
    const Node& node = graph_.nodes[index];
    if (!steps.insert(index).second) return true;
    if (steps.size() > kMaxSteps || node.schema == nullptr || node.schema->is_mutable() ||
        c10::Dispatcher::singleton()
            .findOp(node.schema->operator_name())
            ->hasTag(at::Tag::nondeterministic_seeded))
      return false;
    return std::ranges::all_of(values_in(node.operands), [&](ValueId value) {
      const std::optional<size_t>& producer = producers_[value];
      return held_[value] != nullptr || (producer && add_static_steps(*producer, steps));
    });
  }

  /// A linear layer is left out, as its outputs are the norm's channels only for a matrix.
  bool takes_batch_norm(const Node& layer, const Node& norm) const {
    const Operand* transposed = layer.operand("transposed");
    if (layer.op != "conv1d" && layer.op != "conv2d" && layer.op != "conv3d" &&
        !(layer.op == "convolution" && transposed->literal == false))
      return false;
    const auto is_plain = [&](const Operand* operand) {
      const at::Tensor tensor = tensor_of(operand);
      return tensor.defined() && payload_of(tensor) == nullptr;
    };
    const auto is_plain_or_none = [&](const Operand* operand) {
      return !operand->value || is_plain(operand);
    };
    const Operand* bias = layer.operand("bias");
    return is_plain(layer.operand("weight")) && has_one_reader(*layer.operand("weight")) &&
           is_plain_or_none(bias) && (!bias->value || has_one_reader(*bias)) &&
           is_plain(norm.operand("running_mean")) && is_plain(norm.operand("running_var")) &&
           is_plain_or_none(norm.operand("weight")) && is_plain_or_none(norm.operand("bias"));
  }

  static void set_bias(json& node, const std::string& value) {
    auto& inputs = node["inputs"].get_ref<json::array_t&>();
    std::erase_if(inputs, [](const json& input) { return input.at("name") == "bias"; });
    inputs.insert(inputs.begin() + 2, node_input("bias", tensor_argument(value)));
  }

  const Method& method_;
  const Graph& graph_;
  std::vector<int64_t> readers_;
  std::vector<const std::string*> held_;
  std::vector<std::optional<size_t>> producers_;
  std::vector<bool> is_removed_;
  std::set<std::string> dropped_;
  std::vector<Addition> added_;
  std::vector<Biased> biased_;
};

std::optional<Document> fold_each_node(const Method& method, void (Folder::*fold)(size_t)) {
  const at::NoGradGuard no_grad;
  Folder folder(method);
  for (size_t i = 0; i < method.graph().nodes.size(); ++i) (folder.*fold)(i);
  return folder.result();
}

}  // namespace

std::optional<Document> fold_parametrizations(const Method& method) {
  return fold_each_node(method, &Folder::fold_parametrization);
}

std::optional<Document> fold_batch_norms(const Method& method) {
  return fold_each_node(method, &Folder::fold_batch_norm);
}

}  // namespace torchsmash::pt2
