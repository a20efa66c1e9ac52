#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "torchsmash/pt2/schema.h"

namespace torchsmash::pt2 {

/// A parameter, buffer or constant of a program. Tied ones have the same `tensor`.
struct Held {
  at::Tensor tensor;
  bool is_parameter = false;
  bool is_constant = false;  ///< It is not part of the state dict.
  json device = {};          ///< The device that the file names.
};

/// Returns a tensor of any dtype and layout on the storage of `base`, which is no view to autograd.
at::Tensor on_storage_of(const at::Tensor& base, at::ScalarType type, at::IntArrayRef sizes,
                         at::IntArrayRef strides, int64_t offset);

/// Returns the name of the tensor that an input spec takes, or null for an input from the caller.
const std::string* held_name_of(const json& spec);

/// Returns the name of the graph's input for the spec of a held tensor.
const std::string& value_name_of(const json& spec);

json parameter_spec(const std::string& value, const std::string& name);

/// One program of an archive, in the form in which it is edited and stored. An edit keeps every key
/// of the JSON that it does not concern.
struct Document {
  /// An input spec, and its index among all of them after it is inserted.
  using PlacedInput = std::pair<size_t, json>;

  json& graph() { return program.at("graph_module").at("graph"); }
  json& metas() { return graph().at("tensor_values"); }
  json::array_t& nodes() { return graph().at("nodes").get_ref<json::array_t&>(); }
  json::array_t& input_specs();

  /// Removes the held tensors' inputs whose spec `is_removed` accepts, and returns those specs.
  /// Their tensors and metas stay.
  std::vector<PlacedInput> take_inputs(const std::function<bool(const json&)>& is_removed);

  /// Inserts inputs for held tensors. Their tensors and metas must be set as well.
  void insert_inputs(std::vector<PlacedInput> inputs);

  /// Removes the flagged nodes, and the metas of their results unless those are inputs by now.
  void remove_nodes(const std::vector<bool>& is_removed);

  std::string name;
  json program;
  std::map<std::string, Held> tensors = {};
  json step_cache = {};  ///< Null, or its interval and blocks.
};

}  // namespace torchsmash::pt2
