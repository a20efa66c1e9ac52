#include "torchsmash/pt2/document.h"

#include <algorithm>
#include <set>

#include "torchsmash/base/fail.h"

namespace torchsmash::pt2 {

at::Tensor on_storage_of(const at::Tensor& base, at::ScalarType type, at::IntArrayRef sizes,
                         at::IntArrayRef strides, int64_t offset) {
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(base.storage()), base.key_set(), c10::scalarTypeToTypeMeta(type));
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return result;
}

const std::string* held_name_of(const json& spec) {
  const auto [tag, fields] = Tagged(spec);
  if (tag == "user_input" || tag == "constant_input") return nullptr;
  if (tag != "parameter" && tag != "buffer" && tag != "tensor_constant")
    fail("it has an input of the kind {:?}, which torchsmash cannot run", tag);
  return &text_of(fields.at(tag + "_name"));
}

const std::string& value_name_of(const json& spec) {
  return text_of(Tagged(spec).value.at("arg").at("name"));
}

json parameter_spec(const std::string& value, const std::string& name) {
  return {{"parameter", {{"arg", {{"name", value}}}, {"parameter_name", name}}}};
}

json::array_t& Document::input_specs() {
  auto& specs =
      program.at("graph_module").at("signature").at("input_specs").get_ref<json::array_t&>();
  if (specs.size() != items_of(graph().at("inputs")).size())
    fail("it is damaged: its signature and its graph have different inputs");
  return specs;
}

std::vector<Document::PlacedInput> Document::take_inputs(
    const std::function<bool(const json&)>& is_removed) {
  json::array_t specs = std::exchange(input_specs(), {});
  json arguments = std::exchange(graph()["inputs"], json::array());
  std::vector<PlacedInput> taken;
  for (size_t i = 0; i < specs.size(); ++i) {
    if (held_name_of(specs[i]) != nullptr && is_removed(specs[i])) {
      taken.emplace_back(i, std::move(specs[i]));
      continue;
    }
    input_specs().push_back(std::move(specs[i]));
    graph()["inputs"].push_back(std::move(arguments[i]));
  }
  return taken;
}

void Document::insert_inputs(std::vector<PlacedInput> inputs) {
  std::ranges::stable_sort(inputs, {}, &PlacedInput::first);
  json::array_t& specs = input_specs();
  json& arguments = graph()["inputs"];
  json::array_t old_specs = std::exchange(specs, {});
  json old_arguments = std::exchange(arguments, json::array());
  size_t old = 0;
  const auto fill_up_to = [&](size_t place) {
    for (; old < old_specs.size() && specs.size() < place; ++old) {
      specs.push_back(std::move(old_specs[old]));
      arguments.push_back(std::move(old_arguments[old]));
    }
  };
  for (auto& [place, spec] : inputs) {
    fill_up_to(place);
    arguments.push_back(tensor_argument(value_name_of(spec)));
    specs.push_back(std::move(spec));
  }
  fill_up_to(SIZE_MAX);
}

void Document::remove_nodes(const std::vector<bool>& is_removed) {
  const json::array_t& arguments = items_of(graph().at("inputs"));
  const std::set<json> inputs(arguments.begin(), arguments.end());
  json::array_t all = std::exchange(nodes(), {});
  for (size_t i = 0; i < all.size(); ++i) {
    if (!is_removed[i]) {
      nodes().push_back(std::move(all[i]));
      continue;
    }
    for (const json& output : all[i].at("outputs")) {
      if (output.contains("as_tensor") && !inputs.contains(output))
        metas().erase(text_of(output["as_tensor"].at("name")));
    }
  }
}

}  // namespace torchsmash::pt2
