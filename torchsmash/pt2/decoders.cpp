#include "torchsmash/pt2/decoders.h"

#include <ATen/ATen.h>

#include <set>

#include "torchsmash/base/fail.h"
#include "torchsmash/io/weight_entry.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash::pt2 {
namespace {

/// Returns a prefix that none of the graph's names starts with.
std::string unused_prefix(const Graph& graph) {
  std::string prefix = "smash_";
  const auto has_it = [&](const std::string& name) { return name.starts_with(prefix); };
  while (std::ranges::any_of(graph.names, has_it)) prefix += "x_";
  return prefix;
}

/// Returns, for each value, the first node that reads it. The outputs come after the last node.
std::map<std::string, size_t> first_readers(const Graph& graph, size_t nodes) {
  std::map<std::string, size_t> first;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const ValueId value : values_in(graph.nodes[i].operands))
      first.emplace(graph.names[value], std::min(i, nodes));
  }
  for (const ValueId value : values_in(graph.outputs)) first.emplace(graph.names[value], nodes);
  return first;
}

std::string part_name(const std::string& weight, const Part& part) {
  return fmt::format("{}_{}", weight, part.name);
}

json buffer_spec(const std::string& value, const std::string& name) {
  return {{"buffer", {{"arg", {{"name", value}}}, {"buffer_name", name}, {"persistent", true}}}};
}

bool is_dtype_check(const json& node) {
  return node.at("target") == "torch.ops.aten._assert_tensor_metadata.default";
}

}  // namespace

json WeightStorer::store(Document& document, const Graph& graph) {
  json entry;
  if (!document.step_cache.is_null()) entry["step_cache"] = document.step_cache;
  const std::vector<Document::PlacedInput> inputs = document.take_inputs(
      [&](const json& spec) { return is_packed(document.tensors.at(*held_name_of(spec)).tensor); });
  if (inputs.empty()) return entry;

  const std::string prefix = unused_prefix(graph);
  std::map<std::string, size_t> readers = first_readers(graph, document.nodes().size());
  // The graph leaves out the operands of these checks, but PyTorch runs them.
  for (size_t i = 0; i < document.nodes().size(); ++i) {
    if (!is_dtype_check(document.nodes()[i])) continue;
    const json& checked = document.nodes()[i]["inputs"].at(0).at("arg").at("as_tensor").at("name");
    size_t& first = readers.try_emplace(checked, i).first->second;
    first = std::min(first, i);
  }
  const auto is_state = [](const json& spec) {
    return spec.contains("parameter") || spec.contains("buffer");
  };
  const size_t first_place = std::ranges::count_if(document.input_specs(), is_state);
  std::vector<Document::PlacedInput> parts;
  std::vector<json::array_t> decoders(document.nodes().size() + 1);
  std::map<const PackedWeight*, size_t> numbers;
  json& weights = entry["weights"];
  for (const auto& [place, spec] : inputs) {
    const std::string& name = *held_name_of(spec);
    const Held held = document.tensors.at(name);
    const PackedWeight* packed = source_of(held.tensor)->packed.get();
    const auto [stored, is_unknown] = unpacked_.try_emplace(packed);
    if (is_unknown) stored->second = packed->unpack();
    const CompressedWeight& weight = stored->second;
    const auto [number, is_new] = numbers.try_emplace(packed, numbers.size());
    const std::string part_prefix = fmt::format("{}{}_", prefix, number->second);
    if (is_new) {
      const WeightEntry described = WeightEntry::of(weight);
      weights.push_back({{"weight", described.to_json()}});
      for (const Part* part : described.parts) {
        const std::string value = part_prefix + std::string(part->name);
        const Held buffer{.tensor = weight.*part->tensor, .device = held.device};
        if (!document.tensors.emplace(part_name(name, *part), buffer).second)
          fail("'{}' names both a tensor and a part of a compressed weight",
               part_name(name, *part));
        document.metas()[value] = meta_of(buffer.tensor, held.device);
        parts.emplace_back(first_place + parts.size(), buffer_spec(value, part_name(name, *part)));
      }
    }
    const std::string& value = value_name_of(spec);
    weights[number->second]["inputs"].push_back(
        {{"place", place}, {"spec", spec}, {"meta", document.metas().at(value)}});
    // A weight is decoded just before its first use, so that few are in memory at once.
    if (const auto reader = readers.find(value); reader != readers.end()) {
      add_decoder_nodes(weight, held.tensor,
                        {part_prefix, fmt::format("{}at{}_", prefix, place), value},
                        decoders[reader->second], document.metas());
    } else {
      document.metas().erase(value);
    }
    document.tensors.erase(name);
  }
  document.insert_inputs(std::move(parts));
  json::array_t nodes = std::exchange(document.nodes(), {});
  for (size_t i = 0; i < decoders.size(); ++i) {
    std::ranges::move(decoders[i], std::back_inserter(document.nodes()));
    if (i < nodes.size()) document.nodes().push_back(std::move(nodes[i]));
  }
  entry["prefix"] = prefix;
  return entry;
}

at::Tensor WeightRestorer::restore_weight(Document& document, const json& weight,
                                          c10::Device device) {
  check_keys(weight, {"weight", "inputs"}, "a compressed weight");
  const json& first = weight.at("inputs").at(0);
  const std::string* name = held_name_of(first.at("spec"));
  if (name == nullptr) fail("it is damaged: a compressed weight has no name");
  const std::string owner = fmt::format("{:?}", *name);
  const WeightEntry entry = WeightEntry::parse(weight.at("weight"), owner);
  std::map<const Part*, at::Tensor> parts;
  for (const Part* part : entry.parts) {
    const auto held = document.tensors.extract(part_name(*name, *part));
    if (held.empty()) fail("{} lacks its {}", owner, part->name);
    parts[part] = held.mapped().tensor;
  }
  at::Tensor& tensor = weights_[parts.at(entry.parts[0]).unsafeGetTensorImpl()];
  if (tensor.defined()) return tensor;
  const auto fetch = [&](const Part& part) { return parts.at(&part).detach().cpu().contiguous(); };
  const auto packed = std::make_shared<PackedWeight>(entry.read(fetch, owner));
  const json& meta = first.at("meta");
  const at::ScalarType type = scalar_type_of(meta.at("dtype"));
  if (!at::isFloatingType(type)) fail("{} is damaged: it is compressed, but not of floats", owner);
  const at::Tensor layout = at::empty_strided(
      packed->shape(), c10::fmap(items_of(meta.at("strides")), example_size), at::kMeta);
  return tensor = make_virtual(
             at::empty({0}, device), layout.sizes(), layout.strides(), type,
             Source{.packed = packed, .required_grad = meta.at("requires_grad").get<bool>()});
}

std::vector<at::Tensor> WeightRestorer::restore_weights(Document& document, const json& entry,
                                                        c10::Device device) {
  if (entry.is_null()) return {};
  check_keys(entry, {"step_cache", "prefix", "weights"}, "its manifest");
  if (!entry.contains("weights")) return {};
  return c10::fmap(items_of(entry["weights"]),
                   [&](const json& weight) { return restore_weight(document, weight, device); });
}

SkipsMember decoder_metas(const json& entry) {
  if (!entry.contains("prefix")) return nullptr;
  return [prefix = text_of(entry["prefix"])](size_t depth, const std::string& key) {
    constexpr size_t kMetaDepth = 4;  // Within graph_module, graph and tensor_values.
    return depth == kMetaDepth && key.starts_with(prefix);
  };
}

void restore_graph(Document& document, const json& entry, c10::ArrayRef<at::Tensor> weights) {
  if (entry.is_null()) return;
  document.step_cache = optional_member(entry, "step_cache");
  if (!entry.contains("weights")) return;
  const std::string& prefix = text_of(entry.at("prefix"));
  document.take_inputs([&](const json& one) { return value_name_of(one).starts_with(prefix); });

  std::vector<Document::PlacedInput> inputs;
  std::set<std::string> results;
  for (size_t i = 0; i < weights.size(); ++i) {
    for (const json& input : items_of(entry["weights"][i].at("inputs"))) {
      const json& spec = input.at("spec");
      const std::string* name = held_name_of(spec);
      if (name == nullptr) fail("it is damaged: a compressed weight has no name");
      const bool is_parameter = spec.contains("parameter");
      const bool is_state = is_parameter || Tagged(spec).value.value("persistent", false);
      document.tensors[*name] = {weights[i], is_parameter, !is_state,
                                 input.at("meta").at("device")};
      document.metas()[*results.insert(value_name_of(spec)).first] = input["meta"];
      inputs.emplace_back(integer_of(input.at("place")), spec);
    }
  }
  document.insert_inputs(std::move(inputs));
  std::vector<bool> is_decoder;
  for (const json& node : document.nodes()) {
    const json::array_t& outputs = items_of(node.at("outputs"));
    const bool gives_tensor = outputs.size() == 1 && outputs[0].contains("as_tensor");
    const std::string name = gives_tensor ? text_of(outputs[0]["as_tensor"].at("name")) : "";
    is_decoder.push_back(gives_tensor && (name.starts_with(prefix) || results.contains(name)));
  }
  document.remove_nodes(is_decoder);
}

}  // namespace torchsmash::pt2
