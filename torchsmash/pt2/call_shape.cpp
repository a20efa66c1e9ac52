#include "torchsmash/pt2/call_shape.h"

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash::pt2 {
namespace {

using Leaves = std::vector<std::optional<c10::IValue>>;

/// Returns the keys that a node's context lists, or null if it is anything else.
json keys_in(const json& context) {
  if (context.is_string() && text_of(context).starts_with('['))
    return keys_in(parse_json(text_of(context), "a pytree's context"));
  if (context.is_object()) return keys_in(optional_member(context, "dict_context"));
  const auto is_key = [](const json& key) { return key.is_string() || key.is_number_integer(); };
  return context.is_array() && std::ranges::all_of(context, is_key) ? context : json();
}

Tree tree_of(const json& node, const json& named_tuples) {
  const json& type = node.at("type");
  if (type.is_null()) return {};
  Tree tree{.kind = type == "builtins.list" ? Tree::Kind::kList : Tree::Kind::kTuple};
  for (const json& child : items_of(node.at("children_spec")))
    tree.children.push_back(tree_of(child, named_tuples));
  const json& context = node.at("context");
  const bool is_named_tuple = type == "collections.namedtuple";
  const json keys = keys_in(
      is_named_tuple
          ? optional_member(optional_member(named_tuples, text_of(context).c_str()), "field_names")
          : context);
  if (keys.is_null() || keys.size() != tree.children.size()) return tree;
  for (const json& key : keys)
    tree.keys.push_back(key.is_string() ? c10::IValue(text_of(key)) : integer_of(key));
  if (is_named_tuple) {
    tree.name = text_of(context).substr(text_of(context).rfind('.') + 1);
  } else {
    tree.kind = Tree::Kind::kDict;
  }
  return tree;
}

std::string key_text(const c10::IValue& key) {
  return key.isString() ? key.toStringRef() : std::to_string(key.toInt());
}

std::string child_path(const Tree& tree, size_t index, const std::string& path) {
  return path + '.' + (tree.keys.empty() ? std::to_string(index) : key_text(tree.keys[index]));
}

void list_paths(const Tree& tree, const std::string& path, std::vector<std::string>& paths) {
  if (tree.kind == Tree::Kind::kLeaf) paths.push_back(path);
  for (size_t i = 0; i < tree.children.size(); ++i)
    list_paths(tree.children[i], child_path(tree, i, path), paths);
}

std::vector<c10::IValue> children_of(const Tree& tree, const c10::IValue& value,
                                     const std::string& path) {
  if (tree.kind != Tree::Kind::kDict) {
    std::vector<c10::IValue> items;
    if (value.isTuple()) items = value.toTupleRef().elements().vec();
    if (value.isList()) items = value.toListRef().vec();
    if ((!value.isTuple() && !value.isList()) || items.size() != tree.children.size())
      fail("the input '{}' must be a tuple or list of {} items", path, tree.children.size());
    return items;
  }
  const auto has = [&](const c10::IValue& key) { return value.toGenericDict().contains(key); };
  if (!value.isGenericDict() || value.toGenericDict().size() != tree.keys.size() ||
      !std::ranges::all_of(tree.keys, has))
    fail("the input '{}' must be a dict with the keys {}", path,
         fmt::join(c10::fmap(tree.keys, key_text), ", "));
  return c10::fmap(tree.keys,
                   [&](const c10::IValue& key) { return value.toGenericDict().at(key); });
}

void add_leaves(const Tree& tree, const c10::IValue* value, const std::string& path,
                Leaves& leaves) {
  if (tree.kind == Tree::Kind::kLeaf)
    return leaves.push_back(value == nullptr ? std::nullopt : std::optional(*value));
  const auto items =
      value == nullptr ? std::vector<c10::IValue>() : children_of(tree, *value, path);
  for (size_t i = 0; i < tree.children.size(); ++i) {
    add_leaves(tree.children[i], value == nullptr ? nullptr : &items[i], child_path(tree, i, path),
               leaves);
  }
}

c10::IValue nested(const Tree& tree, c10::Stack::iterator& next) {
  if (tree.kind == Tree::Kind::kLeaf) return std::move(*next++);
  std::vector<c10::IValue> items;
  items.reserve(tree.children.size());
  for (const Tree& child : tree.children) items.push_back(nested(child, next));
  const c10::TypePtr item_type = std::ranges::all_of(items, &c10::IValue::isTensor)
                                     ? c10::TypePtr(c10::TensorType::get())
                                     : c10::AnyType::get();
  if (tree.kind == Tree::Kind::kList) {
    c10::impl::GenericList list(item_type);
    for (c10::IValue& item : items) list.push_back(std::move(item));
    return list;
  }
  if (tree.kind == Tree::Kind::kDict) {
    const bool has_names = std::ranges::all_of(tree.keys, &c10::IValue::isString);
    c10::impl::GenericDict dict(
        has_names ? c10::TypePtr(c10::StringType::get()) : c10::AnyType::get(), item_type);
    for (size_t i = 0; i < items.size(); ++i) dict.insert(tree.keys[i], std::move(items[i]));
    return dict;
  }
  if (tree.name.empty()) return c10::ivalue::Tuple::create(std::move(items));
  const auto types =
      c10::fmap(items, [](const c10::IValue& item) { return c10::unshapedType(item.type()); });
  const auto type = c10::TupleType::createNamed(c10::QualifiedName(tree.name),
                                                c10::fmap(tree.keys, key_text), types);
  return c10::ivalue::Tuple::createNamed(std::move(items), type);
}

}  // namespace

CallShape::CallShape(const json& graph_module) {
  const json& signature = graph_module.at("module_call_graph").at(0).at("signature");
  const auto read = [&](const char* key) {
    return tree_of(parse_json(text_of(signature.at(key)), key).at(1),
                   optional_member(graph_module, "treespec_namedtuple_fields"));
  };
  const Tree inputs = read("in_spec");
  if (inputs.children.size() != 2 ||
      inputs.children[1].keys.size() != inputs.children[1].children.size())
    fail("it is damaged: in_spec is no pair of positional and named arguments");
  arguments_ = inputs.children[0].children;
  const json& names = optional_member(signature, "forward_arg_names");
  for (size_t i = 0; i < arguments_.size(); ++i)
    argument_names_.push_back(i < names.size() ? text_of(names.at(i)) : fmt::format("arg_{}", i));
  std::ranges::copy(inputs.children[1].children, std::back_inserter(arguments_));
  std::ranges::transform(inputs.children[1].keys, std::back_inserter(argument_names_), key_text);
  for (size_t i = 0; i < arguments_.size(); ++i)
    list_paths(arguments_[i], argument_names_[i], input_paths_);
  output_ = read("out_spec");
  std::vector<std::string> output_paths;
  list_paths(output_, "", output_paths);
  output_count_ = output_paths.size();
}

Leaves CallShape::flatten(const std::vector<c10::IValue>& positional,
                          const std::unordered_map<std::string, c10::IValue>& named) const {
  if (positional.size() > arguments_.size())
    fail("the program takes {} inputs ({}), not {}", arguments_.size(),
         fmt::join(argument_names_, ", "), positional.size());
  std::vector<const c10::IValue*> given(arguments_.size());
  for (size_t i = 0; i < positional.size(); ++i) given[i] = &positional[i];
  for (const auto& [name, value] : named) {
    if (argument_names_.empty()) fail("the program takes no inputs");
    const auto found = std::ranges::find(argument_names_, name);
    if (found == argument_names_.end()) fail_unknown("input", name, argument_names_);
    if (std::exchange(given[found - argument_names_.begin()], &value) != nullptr)
      fail("the input '{}' is given both by position and by name", name);
  }
  Leaves leaves;
  for (size_t i = 0; i < given.size(); ++i)
    add_leaves(arguments_[i], given[i], argument_names_[i], leaves);
  return leaves;
}

c10::IValue CallShape::nest(c10::Stack outputs) const {
  auto next = outputs.begin();
  return nested(output_, next);
}

}  // namespace torchsmash::pt2
