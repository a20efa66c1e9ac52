#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "torchsmash/torchscript/graphs.h"

namespace torchsmash {

/// Starts the name of a submodule that only holds lifted constants, and is no part of their names.
inline constexpr std::string_view kConstantsHolder = "torchsmash_constants_";

/// A place in a module that holds a tensor: an attribute, or an item of a list that is one.
struct Slot {
  jit::Module owner;
  std::string attribute;
  std::optional<size_t> index;
  std::string name;  ///< From the root, with dots.
  at::Tensor tensor;
  bool is_parameter = false;

  /// A list is replaced by a changed copy, since another module may share it.
  void set(const at::Tensor& value) const;
};

/// Returns the module's own slots, without those of its submodules.
std::vector<Slot> own_slots(const jit::Module& module, const std::string& prefix = "");

/// Returns the slots of `root` and of every module below it.
std::vector<Slot> slots_of(const jit::Module& root);

/// Tensors that a file would also hold outside any slot, where we cannot decode them: in dicts,
/// tuples and objects, and in modules that pickle themselves.
std::set<const c10::TensorImpl*> pinned_tensors(const jit::Module& root);

}  // namespace torchsmash
