// A graph takes and returns flat lists. This is the nesting that its callers see.
#pragma once

#include <ATen/core/ivalue.h>

#include <string>
#include <unordered_map>
#include <vector>

#include "torchsmash/pt2/schema.h"

namespace torchsmash::pt2 {

/// The structure of a nested value, as in PyTorch's pytrees.
struct Tree {
  enum class Kind { kLeaf, kTuple, kList, kDict };

  Kind kind = Kind::kLeaf;
  std::vector<Tree> children = {};
  std::vector<c10::IValue> keys = {};  ///< A dict's keys, or a named tuple's fields.
  std::string name = {};               ///< A named tuple's type.
};

class CallShape {
 public:
  CallShape() = default;
  explicit CallShape(const json& graph_module);

  /// The path of each input leaf: an argument's name, and then any keys or indices, joined by dots.
  const std::vector<std::string>& input_paths() const { return input_paths_; }
  size_t output_count() const { return output_count_; }

  /// Returns the leaves of a call's arguments. Those of an argument that is not given are empty.
  std::vector<std::optional<c10::IValue>> flatten(
      const std::vector<c10::IValue>& positional,
      const std::unordered_map<std::string, c10::IValue>& named) const;

  /// Nests the outputs in tuples, lists and dicts. A class with named fields becomes a dict.
  c10::IValue nest(c10::Stack outputs) const;

 private:
  std::vector<std::string> argument_names_;
  std::vector<Tree> arguments_;
  std::vector<std::string> input_paths_;
  Tree output_;
  size_t output_count_ = 0;
};

}  // namespace torchsmash::pt2
