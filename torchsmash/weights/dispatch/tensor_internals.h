// Wraps the LibTorch internals that virtual weights need. tests/weights/tensor_internals_test.cpp
// pins the behaviour that this relies on.
//
// A virtual weight is the caller's own TensorImpl with one more dispatch key and a payload, so
// every holder of the tensor sees the change, and every op on it comes to dispatch.cpp first.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <memory>
#include <variant>

#include "torchsmash/weights/dispatch/observer.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// PyTorch reserves this key for use outside its tree. It sits above autograd, so `linear` and
/// `conv2d` arrive before they are decomposed.
inline constexpr auto kVirtualKey = c10::DispatchKey::DeferredInit;

/// The state behind a virtual weight. An observer can be combined with any one of the others.
struct Source {
  std::shared_ptr<const PackedWeight> packed;  ///< If set, the tensor has no storage.
  at::Tensor mask;                             ///< Bool; false where the weight reads as zero.
  std::weak_ptr<const Observer> observer;      ///< Weak, since a copy of the weight may outlive it.
  /// The values in a narrower type, upcast on each read. If set, the tensor has no storage.
  at::Tensor narrow;
  /// Under a mask the storage holds zeros, for whatever reads memory itself, and this holds the
  /// values that they replaced. `set_source` keeps it.
  at::Tensor hidden;
  bool required_grad = false;  ///< Its `requires_grad` before it was packed.

  bool has_storage() const { return packed == nullptr && !narrow.defined(); }
};

/// A transposed or sliced matrix that has not been computed, so that a kernel can still take it.
struct MatrixView {
  at::Tensor weight;
  std::array<Range, 2> ranges;  ///< Along the axes of `weight`.
  bool transposed = false;
};

/// Any other view. Its values are a temporary, to which a write must not seem to succeed.
struct ReadOnly {
  at::Tensor values;
};

using Payload = std::variant<Source, MatrixView, ReadOnly>;

/// Returns null for an ordinary tensor. The pointer is valid until the tensor's source is next set.
const Payload* payload_of(const at::Tensor& tensor);

/// Returns null unless `tensor` is itself a virtual weight.
inline const Source* source_of(const at::Tensor& tensor) {
  return std::get_if<Source>(payload_of(tensor));
}

/// Changes `weight` in place. A packed source frees the storage and drops gradients; an empty one
/// makes the tensor ordinary again. A packed weight can only be given another packed source.
void set_source(const at::Tensor& weight, Source source);

/// Gives a weight other contents, of any shape, only while this lives. Its values, mask and
/// gradient are kept meanwhile.
class TrialContents {
 public:
  TrialContents(const at::Tensor& weight, std::shared_ptr<const PackedWeight> packed);
  TrialContents(const at::Tensor& weight, const at::Tensor& values);
  /// Makes an ordinary tensor's own values read as the type `wider`.
  TrialContents(const at::Tensor& weight, at::ScalarType wider);
  TrialContents(const TrialContents&) = delete;
  TrialContents& operator=(const TrialContents&) = delete;
  ~TrialContents();

 private:
  explicit TrialContents(const at::Tensor& weight);

  at::Tensor weight_;
  at::Tensor before_;
};

/// Makes `weight`, in place, an ordinary tensor with the storage of `values`.
void set_values(const at::Tensor& weight, const at::Tensor& values);

/// A new tensor without storage, on the device of `like`, to which a packed source is brought.
at::Tensor make_virtual(const at::Tensor& like, at::IntArrayRef sizes, at::IntArrayRef strides,
                        at::ScalarType type, Payload payload);

/// An ordinary view of the storage behind a masked or observed weight, which autograd follows.
at::Tensor stored_values(const at::Tensor& weight);

/// Returns the stored values including those that a mask hides, in a copy if there is a mask.
at::Tensor unmasked_values(const at::Tensor& weight);

/// Puts a masked weight's hidden values back into its storage while it lives, for a write.
class Unhidden {
 public:
  explicit Unhidden(at::Tensor weight);
  Unhidden(const Unhidden&) = delete;
  Unhidden& operator=(const Unhidden&) = delete;
  ~Unhidden();

 private:
  at::Tensor weight_;
  Source source_;
};

/// Makes a packed weight an ordinary tensor of `values`, trainable if it was before.
void restore_values(const at::Tensor& weight, const at::Tensor& values);

/// Within its scope, this thread's ops bypass dispatch.cpp.
struct BelowVirtualWeights {
  c10::impl::ExcludeDispatchKeyGuard guard{kVirtualKey};
};

/// Sends all of this thread's ops to dispatch.cpp, which then skips random fills.
/// Returns the earlier setting.
bool set_skipping_fills(bool skip);
bool is_skipping_fills();

/// Whether the tensor is ordinary float32 in the CPU's memory, and not empty.
bool is_plain_float(const at::Tensor& tensor);

/// Returns null unless the weight is packed float32 on the CPU, and nothing observes it.
std::shared_ptr<const PackedWeight> unobserved_packed(const at::Tensor& weight);

/// Whether the tensor is plain float32, and a contiguous vector of this length.
bool is_float_vector(const at::Tensor& tensor, int64_t length);

/// Whether the JIT tracer is on. It records ATen ops, and would miss a kernel of ours.
bool is_tracing();

}  // namespace torchsmash
