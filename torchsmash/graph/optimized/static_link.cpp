#include "torchsmash/graph/optimized/static_link.h"

#include <ATen/ATen.h>

#include "torchsmash/graph/optimized/epilogue.h"
#include "torchsmash/graph/optimized/fusion.h"

namespace torchsmash {
namespace {

c10::IValue make_link(const c10::Stack& weights, StaticLink::Readers readers) {
  const std::shared_ptr<const PackedWeight> first = unobserved_packed(weights[0].toTensor());
  if (first == nullptr || !first->reads_codes()) return {};
  auto link = c10::make_intrusive<StaticLink>();
  link->reader = first.get();
  const auto is_served = [&](const c10::IValue& weight) {
    const std::shared_ptr<const PackedWeight> packed = unobserved_packed(weight.toTensor());
    return packed != nullptr && link->serves(*packed);
  };
  link->needs_floats = readers.has_others || !std::ranges::all_of(weights, is_served) ||
                       (readers.has_skips && !first->transform().range.serves_skips);
  if (readers.is_pooled && (link->needs_floats || !link->keeps_order())) return {};
  return c10::IValue::make_capsule(std::move(link));
}

c10::IValue make_part_link(const c10::IValue& whole, c10::ArrayRef<c10::IValue> earlier) {
  if (whole.isNone()) return {};
  const auto& joined = static_cast<const StaticLink&>(*whole.toCapsule());
  if (joined.needs_floats) return {};
  auto link = c10::make_intrusive<StaticLink>();
  link->reader = joined.reader;
  for (const c10::IValue& part : earlier) link->first_channel += part.toTensor().size(1);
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

Node StaticLink::part_node(ValueId whole, std::span<const ValueId> earlier, ValueId result) {
  const auto run = [](const Node&, c10::Stack& stack) {
    stack[0] = make_part_link(stack[0], c10::ArrayRef(stack).slice(1));
  };
  std::vector<Operand> operands = {{.value = whole}};
  for (const ValueId part : earlier) operands.push_back({.value = part});
  return {.op = std::string(kStaticLinkOp),
          .run = run,
          .operands = std::move(operands),
          .results = {{.value = result}}};
}

const StaticLink* StaticLink::standing_in(const at::Tensor& x,
                                          c10::ArrayRef<const StaticLink*> links) {
  const auto* const found = std::ranges::find_if(links, [&](const StaticLink* link) {
    return link->stand_in.defined() && link->stand_in.is_same(x);
  });
  return found == links.end() ? nullptr : *found;
}

bool StaticLink::keeps_order() const {
  const at::Tensor& scales = reader->transform().scales;
  return !scales.defined() ||
         std::ranges::min(std::span(scales.data_ptr<float>(), scales.numel())) > 0;
}

bool StaticLink::serves(const PackedWeight& weight) const {
  return &weight == reader || (weight.reads_codes() && weight.transform() == reader->transform());
}

at::Tensor StaticLink::produce(StaticLink* link, at::IntArrayRef sizes, Write write) {
  const auto write_to = [&](const at::Tensor& floats, const kernels::CodeOutput& codes) {
    write({.rows = {0, sizes[1]},
           .y = floats.defined() ? floats.data_ptr<float>() : nullptr,
           .stride = sizes[1],
           .codes = codes});
  };
  if (link != nullptr && link->reader->shape().size() == sizes.size()) {
    at::DimVector stored(sizes);
    std::rotate(stored.begin() + 1, stored.begin() + 2, stored.end());
    StaticQuantizer quantizer = link->quantizer(sizes[1]);
    const at::Tensor codes = empty_codes(stored);
    at::Tensor floats = link->needs_floats ? empty_channels_last(sizes, 1) : at::Tensor();
    write_to(floats, quantizer.output(codes.data_ptr<uint8_t>()));
    if (!quantizer.has_nan()) link->codes = codes;
    if (floats.defined()) return floats;
    if (!quantizer.has_nan()) return link->hold(codes);
  }
  at::Tensor floats = empty_channels_last(sizes, 1);
  write_to(floats, {});
  return floats;
}

at::Tensor StaticLink::hold(at::Tensor given) {
  codes = std::move(given);
  return stand_in = codes.movedim(-1, 1);
}

StaticQuantizer StaticLink::quantizer(int64_t channels) const {
  return {reader->transform(), Range{first_channel, first_channel + channels}};
}

at::Tensor StaticLink::floats() const {
  return quantizer(codes.size(-1)).dequantize(codes).movedim(-1, 1);
}

}  // namespace torchsmash
