#pragma once

#include <ATen/core/ivalue.h>

#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// Remembers an operand, to tell whether a later call has an equal one. It copies floats, since a
/// version counter would miss a write through a pointer, and keeps no packed weight alive.
class OperandCopy {
 public:
  explicit OperandCopy(const c10::IValue& operand);

  /// It is always false for an operand of a kind that cannot be compared.
  bool equals(const c10::IValue& operand) const;

 private:
  std::optional<c10::IValue> number_;  ///< Or None.
  std::weak_ptr<const PackedWeight> packed_;
  std::vector<float> floats_;  ///< In the order of the memory.
  at::DimVector sizes_;
  at::DimVector strides_;
};

}  // namespace torchsmash
