// What a model does with each of its tensors, read op by op from its graphs.
#pragma once

#include <ATen/core/function_schema.h>

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "torchsmash/graph/role.h"

namespace torchsmash {

struct GraphUses {
  std::optional<Role> layer;  ///< The kind of its first use as a layer.
  int64_t output_axis = 0;
  bool fusable = true;           ///< Whether a kernel takes every use as a layer.
  int64_t groups = 1;            ///< The most of any convolution that reads it.
  bool has_both_axes = false;    ///< Another use has its outputs along the other axis.
  bool is_head = false;          ///< It is both looked up and multiplied.
  bool reads_raw_input = false;  ///< No layer or norm lies between it and an input or a spectrum.
  bool is_stack = false;         ///< It has three axes, and its matrices are multiplied.
  bool is_added = false;         ///< It is added, as a position embedding is.
  std::string other_op;          ///< An op that reads its values in any other way.
  std::string writing_op;

  /// Adds uses that come after these.
  void merge(const GraphUses& later);
};

struct ModuleUses {
  /// Holds only the tensors that some method writes, or that it reads and that have two or more
  /// axes.
  std::map<const c10::TensorImpl*, GraphUses> tensors;

  /// Every tensor that a method reads from a module, of any shape.
  std::set<const c10::TensorImpl*> fetched;
  /// A dropout or batch norm that is fixed in training mode, or else empty.
  std::string training_op;

  /// A dropout or batch norm that follows the module's training mode, or else empty.
  std::string modal_op;
};

/// A weight, or a view of one.
struct WeightView {
  const c10::TensorImpl* weight;
  bool transposed = false;
  bool reshaped = false;  ///< No kernel can follow such a view.

  bool copied = false;  ///< A write to a copy leaves the weight alone.

  bool is_restacked = false;  ///< It is one matrix of a batch.
  bool operator==(const WeightView&) const = default;
};

/// What last set the scale of a value. The channels of a raw one may differ in size by any factor.
enum class Scale { kConstant, kLearned, kRaw };

/// What a value of a graph may hold.
struct Flow {
  std::vector<WeightView> views = {};  ///< For a container, those of all its items.
  Scale scale = Scale::kConstant;

  void merge(const Flow& other);
};

/// One op of any kind of graph.
struct OpSite {
  std::string_view name;  ///< As in "aten::linear".
  const c10::FunctionSchema* schema = nullptr;
  std::vector<Flow> inputs;

  /// Returns the input of that index, if it is a constant.
  std::function<std::optional<c10::IValue>(size_t)> constant;
  bool gives_only_numbers = false;      ///< It has results, and none can hold a tensor.
  bool has_group_for_each_row = false;  ///< A convolution's groups are `weight.size(0)`.
};

bool may_hold_tensor(const c10::TypePtr& type);

/// Records in `uses` what the op does with weights, and returns what its results may hold.
Flow follow_op(const OpSite& site, ModuleUses& uses);

}  // namespace torchsmash
