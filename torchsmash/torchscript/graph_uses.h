// What a TorchScript module does with each of its tensors, read from its graphs alone.
#pragma once

#include <map>
#include <optional>
#include <string>

#include <set>
#include "torchsmash/graph/op_table.h"
#include "torchsmash/torchscript/graphs.h"

namespace torchsmash {

struct GraphUses {
  std::optional<Role> layer;  ///< The kind of its first use as a layer.
  int64_t output_axis = 0;
  bool fusable = true;           ///< Whether a kernel takes every use as a layer.
  bool is_grouped = false;       ///< A convolution that reads it has groups.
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

/// Analyzes how each tensor is used. Tensor constants are not seen, so lift them first.
ModuleUses find_uses(const jit::Module& root);

}  // namespace torchsmash
