#include "torchsmash/graph/optimized/operand_copy.h"

#include <cstring>

#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {

OperandCopy::OperandCopy(const c10::IValue& operand) {
  if (operand.isNone() || operand.isInt() || operand.isDouble() || operand.isBool())
    number_ = operand;
  if (!operand.isTensor()) return;
  const at::Tensor& tensor = operand.toTensor();
  packed_ = unobserved_packed(tensor);
  if (!is_plain_float(tensor) || !tensor.is_non_overlapping_and_dense()) return;
  const auto* const first = static_cast<const float*>(tensor.const_data_ptr());
  floats_.assign(first, first + tensor.numel());
  sizes_ = at::DimVector(tensor.sizes());
  strides_ = at::DimVector(tensor.strides());
}

bool OperandCopy::equals(const c10::IValue& operand) const {
  if (!operand.isTensor()) return number_ == operand;
  const at::Tensor& tensor = operand.toTensor();
  if (floats_.empty()) {
    const std::shared_ptr<const PackedWeight> packed = unobserved_packed(tensor);
    return packed != nullptr && packed == packed_.lock();
  }
  return is_plain_float(tensor) && tensor.sizes().equals(sizes_) &&
         tensor.strides().equals(strides_) &&
         std::memcmp(tensor.const_data_ptr(), floats_.data(), floats_.size() * sizeof(float)) == 0;
}

}  // namespace torchsmash
