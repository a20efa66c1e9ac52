#include "torchsmash/weights/dispatch/virtual_weight.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {
namespace {

/// The source of `weight`, which is empty for an ordinary tensor.
Source current_source(const at::Tensor& weight) {
  if (!weight.defined()) fail("the weight is undefined");
  if (payload_of(weight) == nullptr) return {};
  const Source* source = source_of(weight);
  if (source == nullptr) fail("this is a view of a virtual weight; change the weight itself");
  return *source;
}

at::Tensor read(const at::Tensor& weight, const Source& source) {
  if (const PackedWeight* packed = source.packed.get()) {
    return packed->dequantize(weight.scalar_type()).contiguous(weight.suggest_memory_format());
  }
  if (source.narrow.defined()) return source.narrow.to(weight.scalar_type());
  at::Tensor stored = stored_values(weight);
  if (!source.mask.defined()) return stored;
  // Multiplying by the mask would turn a masked infinity into NaN.
  return stored.clone().masked_fill_(source.mask.logical_not(), 0);
}

at::Tensor read(const MatrixView& view) {
  const Source* source = source_of(view.weight);
  const auto cut = [&](const at::Tensor& values, int64_t axis) {
    return values.slice(axis, view.ranges.at(axis).begin, view.ranges.at(axis).end);
  };
  at::Tensor values;
  if (source != nullptr && source->packed != nullptr && source->packed->axes()[0] == 0) {
    values = source->packed->decode(view.ranges[0], view.weight.scalar_type());
  } else {
    values = cut(dense(view.weight), 0);
  }
  values = cut(values, 1).to(view.weight.scalar_type());
  return view.transposed ? values.t() : values;
}

}  // namespace

void mask(const at::Tensor& weight, const at::Tensor& keep) {
  Source source = current_source(weight);
  if (source.packed != nullptr) fail("a packed weight cannot be masked; mask it before packing");
  if (!keep.defined()) fail("the mask is undefined");
  if (keep.sizes() != weight.sizes()) {
    fail("the mask has shape {}, but the weight has {}", keep.sizes().vec(), weight.sizes().vec());
  }
  const at::Tensor kept = keep.to(weight.device()).ne(0);
  source.mask = source.mask.defined() ? source.mask.logical_and(kept) : kept;
  set_source(weight, std::move(source));
}

void unmask(const at::Tensor& weight) {
  Source source = current_source(weight);
  if (!source.mask.defined()) return;
  source.mask.reset();
  set_source(weight, std::move(source));
}

void pack(const at::Tensor& weight, const CompressedWeight& compressed) {
  const Source before = current_source(weight);
  if (!weight.is_floating_point()) {
    fail("only a floating-point weight can be packed, not {}", weight.toString());
  }
  if (weight.sizes() != compressed.shape) {
    fail("the compressed weight has shape {}, but the tensor has {}", compressed.shape,
         weight.sizes().vec());
  }
  set_source(weight,
             {.packed = std::make_shared<PackedWeight>(compressed), .observer = before.observer});
}

void check_can_unpack(const at::Tensor& weight, std::string_view name) {
  if (is_packed(weight) && !source_of(weight)->packed->is_linear())
    fail(
        "{} has input thresholds, an input range or a corrected bias, which an ordinary tensor "
        "cannot hold; torchsmash::dense reads its values alone",
        name);
}

void unpack(const at::Tensor& weight) {
  if (!is_packed(weight)) return;
  check_can_unpack(weight, "the weight");
  const Source before = current_source(weight);
  restore_values(weight, dense(weight));
  set_source(weight, {.observer = before.observer});
}

bool is_packed(const at::Tensor& weight) {
  const Source* source = source_of(weight);
  return source != nullptr && source->packed != nullptr;
}

at::Tensor dense(const at::Tensor& weight) {
  const Payload* payload = payload_of(weight);
  if (payload == nullptr) return weight;
  if (const auto* source = std::get_if<Source>(payload)) return read(weight, *source);
  if (const auto* view = std::get_if<MatrixView>(payload)) return read(*view);
  return std::get<ReadOnly>(*payload).values;
}

ScopedObserver::ScopedObserver(at::Tensor weight, Observer observer) : weight_(std::move(weight)) {
  Source source = current_source(weight_);
  outer_ = source.observer;
  source.observer = observer_ = std::make_shared<Observer>(
      [outer = outer_.lock(), inner = std::move(observer)](const WeightUse& use) {
        if (outer != nullptr) (*outer)(use);
        inner(use);
      });
  set_source(weight_, std::move(source));
}

ScopedObserver::~ScopedObserver() {
  Source source = current_source(weight_);
  source.observer = outer_;
  set_source(weight_, std::move(source));
}

}  // namespace torchsmash
