#include "torchsmash/torchscript/weight_op.h"

#include <c10/util/strides.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/io/weight_entry.h"
#include "torchsmash/weights/dispatch/dispatch.h"

namespace torchsmash {
namespace {

using Handle = c10::intrusive_ptr<ScriptWeight>;

/// The weight's entry as JSON, and its parts in the entry's order.
using State = std::tuple<std::string, std::vector<at::Tensor>>;

State to_state(const Handle& self) {
  const CompressedWeight weight = self->packed->unpack();
  const WeightEntry entry = WeightEntry::of(weight);
  std::vector<at::Tensor> parts;
  parts.reserve(entry.parts.size());
  for (const Part* part : entry.parts) parts.push_back(weight.*part->tensor);
  return {entry.to_json().dump(), parts};
}

Handle from_state(const State& state) {
  const std::string owner = "a compressed weight";
  const WeightEntry entry = WeightEntry::parse(parse_json(std::get<0>(state), owner), owner);
  const std::vector<at::Tensor>& parts = std::get<1>(state);
  if (parts.size() != entry.parts.size())
    fail("{} has {} parts, not {}", owner, parts.size(), entry.parts.size());
  auto next = parts.begin();
  const CompressedWeight weight = entry.read([&](const Part&) { return next++->cpu(); }, owner);
  return c10::make_intrusive<ScriptWeight>(std::make_shared<PackedWeight>(weight));
}

/// The weight in the type of `like`: packed, or with `as_dense` its values.
at::Tensor read_weight(const std::optional<Handle>& weight, const at::Tensor& like, bool as_dense) {
  if (!weight) fail("a compressed weight is missing");
  std::shared_ptr<const PackedWeight> packed = PackedWeight::on((*weight)->packed, like.device());
  if (!like.is_cpu()) {
    const std::scoped_lock lock((*weight)->mutex);
    (*weight)->on_gpu = packed;
  }
  if (as_dense) return read_dense(packed_tensor(packed, like.scalar_type()));
  // The JIT's fuser reads the memory of weights itself, but takes only contiguous ones.
  c10::DimVector strides = c10::contiguous_strides(packed->shape());
  for (int64_t& stride : strides) stride *= 2;
  return make_virtual(like, packed->shape(), strides, like.scalar_type(), Source{.packed = packed});
}

}  // namespace

at::Tensor packed_tensor(const std::shared_ptr<const PackedWeight>& packed, at::ScalarType type) {
  return make_virtual(at::empty({0}, packed->device()), packed->shape(),
                      c10::contiguous_strides(packed->shape()), type, Source{.packed = packed});
}

TORCH_LIBRARY(torchsmash, library) {
  library.class_<ScriptWeight>("Weight").def_pickle(
      [](const Handle& self) { return to_state(self); },
      [](const State& state) { return from_state(state); });
  library.def("weight", &read_weight);
}

}  // namespace torchsmash
