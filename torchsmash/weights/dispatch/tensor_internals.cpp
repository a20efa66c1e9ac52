#include "torchsmash/weights/dispatch/tensor_internals.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/strides.h>

namespace torchsmash {
namespace {

using c10::TensorImpl;

constexpr const char* kNoStorage =
    "a packed weight, or a view of a packed or masked one, has no storage; read it with "
    "torchsmash::dense and save it with torchsmash::save";

struct PayloadMeta final : c10::BackendMeta {
  explicit PayloadMeta(Payload value) : payload(std::move(value)) {}
  Payload payload;
};

/// Copies all but the identity and the autograd state, which the holders of `weight` rely on.
void become(const at::Tensor& weight, const at::Tensor& other) {
  weight.unsafeGetTensorImpl()->shallow_copy_from(other.getIntrusivePtr());
}

/// A new TensorImpl has autograd keys unless it is made in inference mode. It must match `like`.
c10::InferenceMode mode_of(const at::Tensor& like) { return {like.is_inference()}; }

/// A new tensor like `weight` on the storage of `values`.
at::Tensor on_storage(const at::Tensor& weight, const at::Tensor& values,
                      c10::DispatchKeySet keys) {
  const c10::InferenceMode mode = mode_of(weight);
  auto impl = c10::make_intrusive<TensorImpl>(c10::Storage(values.storage()), keys, values.dtype());
  impl->set_sizes_and_strides(values.sizes(), values.strides(), values.storage_offset());
  return at::Tensor(std::move(impl));
}

/// A write to this leaves autograd and the weight's version alone.
at::Tensor memory_of(const at::Tensor& weight) {
  return on_storage(weight, weight, weight.key_set().remove(kVirtualKey));
}

/// A value under the mask that is not zero came through another tensor on the same storage.
at::Tensor with_hidden(const at::Tensor& stored, const Source& source) {
  return stored.where(source.mask.logical_or(stored), source.hidden);
}

void reveal(const at::Tensor& weight, const Source& source) {
  const c10::InferenceMode mode = mode_of(weight);
  const at::Tensor memory = memory_of(weight);
  memory.copy_(with_hidden(memory, source));
}

void hide(const at::Tensor& weight, const Source& source) {
  const c10::InferenceMode mode = mode_of(weight);
  const at::Tensor memory = memory_of(weight);
  memory_of(source.hidden).copy_(memory);
  memory.masked_fill_(source.mask.logical_not(), 0);
}

/// Moves values between the storage and `source.hidden` as the mask changes. A copy of a masked
/// weight brings its own hidden values.
void change_mask(const at::Tensor& weight, Source& source) {
  const Source* before = source_of(weight);
  if (before != nullptr && before->mask.defined()) {
    if (before->mask.is_same(source.mask)) {
      source.hidden = before->hidden;
      return;
    }
    reveal(weight, *before);
    source.hidden.reset();
  }
  if (!source.mask.defined() || source.hidden.defined()) return;
  const c10::InferenceMode mode = mode_of(weight);
  if (at::has_internal_overlap(weight) == at::MemOverlap::Yes)
    set_values(weight, memory_of(weight).clone());
  source.hidden = memory_of(weight).clone();
  memory_of(weight).masked_fill_(source.mask.logical_not(), 0);
}

}  // namespace

const Payload* payload_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(kVirtualKey)) return nullptr;
  const auto* meta = dynamic_cast<PayloadMeta*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
  return meta == nullptr ? nullptr : &meta->payload;
}

void set_source(const at::Tensor& weight, Source source) {
  if (!source.has_storage()) {
    const bool is_packed = source.packed != nullptr;
    const Source* before = source_of(weight);
    source.required_grad = weight.requires_grad() || (before != nullptr && before->required_grad);
    become(weight, make_virtual(weight, weight.sizes(), weight.strides(), weight.scalar_type(),
                                std::move(source)));
    // Besides the gradient, this lets go of the float tensor that a view was taken from.
    if (is_packed) weight.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
    return;
  }
  change_mask(weight, source);
  if (source.mask.defined() || !source.observer.expired()) {
    const at::Tensor changed = on_storage(weight, weight, weight.key_set().add(kVirtualKey));
    changed.unsafeGetTensorImpl()->set_backend_meta(
        c10::make_intrusive<PayloadMeta>(std::move(source)));
    become(weight, changed);
  } else {
    set_values(weight, weight);
  }
}

TrialContents::TrialContents(const at::Tensor& weight)
    : weight_(weight),
      before_(
          make_virtual(weight, weight.sizes(), weight.strides(), weight.scalar_type(), Source{})) {
  become(before_, weight);
}

TrialContents::TrialContents(const at::Tensor& weight, std::shared_ptr<const PackedWeight> packed)
    : TrialContents(weight) {
  const std::vector<int64_t> shape = packed->shape();
  const c10::DimVector strides =
      weight.sizes() == shape ? c10::DimVector(weight.strides()) : c10::contiguous_strides(shape);
  become(weight,
         make_virtual(weight, shape, strides, weight.scalar_type(), Source{std::move(packed)}));
}

TrialContents::TrialContents(const at::Tensor& weight, const at::Tensor& values)
    : TrialContents(weight) {
  set_values(weight, values);
}

TrialContents::TrialContents(const at::Tensor& weight, at::ScalarType wider)
    : TrialContents(weight) {
  become(weight,
         make_virtual(weight, weight.sizes(), weight.strides(), wider, Source{.narrow = before_}));
}

TrialContents::~TrialContents() { become(weight_, before_); }

void set_values(const at::Tensor& weight, const at::Tensor& values) {
  become(weight, on_storage(weight, values, values.key_set().remove(kVirtualKey)));
}

at::Tensor make_virtual(const at::Tensor& like, at::IntArrayRef sizes, at::IntArrayRef strides,
                        at::ScalarType type, Payload payload) {
  if (auto* source = std::get_if<Source>(&payload); source != nullptr && source->packed != nullptr)
    source->packed = PackedWeight::on(source->packed, like.device());
  const c10::InferenceMode mode = mode_of(like);
  auto impl = c10::make_intrusive<TensorImpl>(like.key_set().add(kVirtualKey),
                                              c10::scalarTypeToTypeMeta(type), like.device());
  impl->set_sizes_and_strides(sizes, strides);
  impl->release_storage_and_set_meta_custom_data_ptr_error_msg_(kNoStorage);
  impl->set_backend_meta(c10::make_intrusive<PayloadMeta>(std::move(payload)));
  return at::Tensor(std::move(impl));
}

at::Tensor stored_values(const at::Tensor& weight) {
  const BelowVirtualWeights below;
  at::Tensor view = weight.alias();  // A view inherits the dispatch keys, ours too.
  set_values(view, view);
  return view;
}

at::Tensor unmasked_values(const at::Tensor& weight) {
  const Source& source = *source_of(weight);
  return source.mask.defined() ? with_hidden(stored_values(weight), source) : stored_values(weight);
}

Unhidden::Unhidden(at::Tensor weight) : weight_(std::move(weight)), source_(*source_of(weight_)) {
  reveal(weight_, source_);
}

Unhidden::~Unhidden() {
  if (weight_.sizes() == source_.mask.sizes()) hide(weight_, source_);
}

void restore_values(const at::Tensor& weight, const at::Tensor& values) {
  const bool required_grad = source_of(weight) != nullptr && source_of(weight)->required_grad;
  set_values(weight, values);
  if (required_grad && !weight.is_inference()) weight.set_requires_grad(true);
}

bool set_skipping_fills(bool skip) {
  const bool before = is_skipping_fills();
  c10::impl::tls_set_dispatch_key_included(kVirtualKey, skip);
  return before;
}

bool is_skipping_fills() { return c10::impl::tls_is_dispatch_key_included(kVirtualKey); }

bool is_plain_float(const at::Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() == at::kFloat && tensor.is_cpu() &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         payload_of(tensor) == nullptr && tensor.has_storage() && tensor.numel() > 0;
}

std::shared_ptr<const PackedWeight> unobserved_packed(const at::Tensor& weight) {
  const Source* source = source_of(weight);
  if (source == nullptr || !source->observer.expired() || !weight.is_cpu() ||
      weight.scalar_type() != at::kFloat)
    return nullptr;
  return source->packed;
}

bool is_float_vector(const at::Tensor& tensor, int64_t length) {
  return is_plain_float(tensor) && tensor.dim() == 1 && tensor.size(0) == length &&
         tensor.is_contiguous();
}

bool is_tracing() { return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer); }

}  // namespace torchsmash
