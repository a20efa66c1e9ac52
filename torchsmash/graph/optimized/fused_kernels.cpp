#include "torchsmash/graph/optimized/fused_kernels.h"

#include <algorithm>

namespace torchsmash {

bool is_channels_last_image(const c10::IValue& value) {
  if (!value.isTensor()) return false;
  const at::Tensor& x = value.toTensor();
  return is_plain_float(x) && x.dim() == 4 && x.is_contiguous(at::MemoryFormat::ChannelsLast);
}

c10::IValue Operands::operator[](std::string_view name) const {
  const Operand* operand = node_.operand(name);
  return operand == nullptr ? c10::IValue() : frame_.read(*operand);
}

at::Tensor Operands::tensor(std::string_view name) const {
  c10::IValue value = (*this)[name];
  return value.isTensor() ? std::move(value).toTensor() : at::Tensor();
}

std::optional<std::vector<int64_t>> Operands::per_axis(std::string_view name, int64_t axes,
                                                       int64_t least) const {
  const c10::IValue list = (*this)[name];
  if (!list.isList()) return std::nullopt;
  std::vector<int64_t> values;
  for (const c10::IValue& item : list.toListRef()) values.push_back(item.toInt());
  if (values.size() == 1) values.resize(axes, values[0]);
  if (std::ssize(values) != axes || std::ranges::min(values) < least) return std::nullopt;
  return values;
}

}  // namespace torchsmash
