#include "torchsmash/graph/optimized/static_link.h"

#include <ATen/ATen.h>

#include "torchsmash/graph/optimized/epilogue.h"
#include "torchsmash/graph/optimized/fusion.h"

namespace torchsmash {
namespace {

bool keeps_order(const InputTransform& transform) {
  const at::Tensor& scales = transform.scales;
  return !scales.defined() ||
         std::ranges::min(std::span(scales.data_ptr<float>(), scales.numel())) > 0;
}

c10::IValue make_link(const c10::Stack& weights, StaticLink::Readers readers) {
  const std::shared_ptr<const PackedWeight> first = unobserved_packed(weights[0].toTensor());
  if (first == nullptr || !first->reads_codes()) return {};
  auto link = c10::make_intrusive<StaticLink>();
  link->reader = first;
  const auto is_served = [&](const c10::IValue& weight) {
    const std::shared_ptr<const PackedWeight> packed = unobserved_packed(weight.toTensor());
    return packed != nullptr && link->serves(*packed);
  };
  link->needs_floats =
      readers == StaticLink::Readers::kOthers || !std::ranges::all_of(weights, is_served);
  if (readers == StaticLink::Readers::kPooling &&
      (link->needs_floats || !keeps_order(first->transform())))
    return {};
  return c10::IValue::make_capsule(std::move(link));
}

}  // namespace

Node StaticLink::node(std::vector<Operand> weights, Readers readers, ValueId result) {
  const auto run = [readers](const Node&, c10::Stack& stack) {
    stack[0] = make_link(stack, readers);
  };
  return {.op = std::string(kStaticLinkOp),
          .run = run,
          .operands = std::move(weights),
          .results = {{.value = result}}};
}

bool StaticLink::serves(const PackedWeight& weight) const {
  return &weight == reader.get() ||
         (weight.reads_codes() && weight.transform() == reader->transform());
}

at::Tensor StaticLink::produce(StaticLink* link, at::IntArrayRef sizes, Write write) {
  if (link != nullptr) {
    at::DimVector stored(sizes);
    std::rotate(stored.begin() + 1, stored.begin() + 2, stored.end());
    StaticQuantizer quantizer(link->reader->transform(), sizes[1]);
    const at::Tensor codes = empty_codes(stored);
    at::Tensor floats = link->needs_floats ? empty_channels_last(sizes, 1) : at::Tensor();
    write(floats, quantizer.output(codes.data_ptr<uint8_t>()));
    if (!quantizer.has_nan()) link->codes = codes;
    if (floats.defined()) return floats;
    if (!quantizer.has_nan()) return codes.movedim(-1, 1);
  }
  at::Tensor floats = empty_channels_last(sizes, 1);
  write(floats, {});
  return floats;
}

at::Tensor StaticLink::floats_of(const at::Tensor& image) const {
  if (!codes.defined() || image.is_floating_point()) return image;
  return StaticQuantizer(reader->transform(), codes.size(-1)).dequantize(codes).movedim(-1, 1);
}

}  // namespace torchsmash
