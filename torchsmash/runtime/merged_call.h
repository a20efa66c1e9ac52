// Merges the inputs of several calls into a batch, and splits the outputs again.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <span>
#include <vector>

namespace torchsmash {

inline constexpr const char* kBatcherAttachment = "batcher.json";
inline constexpr int kLongestWait = 60'000;  ///< Milliseconds.

using CallInputs = std::vector<at::Tensor>;

/// Returns a copy of a nested value in which each defined tensor is changed.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change);

/// Returns the batch size, or zero unless all defined inputs agree on their first axis.
int64_t samples_in_call(const CallInputs& inputs);

/// Returns the sequence length (the second axis), or zero unless all inputs that have one agree.
int64_t length_of_call(const CallInputs& inputs);

bool can_merge(const CallInputs& first, const CallInputs& second, bool pads);

/// How many of these calls, which are sorted by length, should run apart from the longer ones.
/// Zero unless that saves more padding than a further run costs.
size_t count_much_shorter(std::span<const CallInputs* const> calls);

CallInputs merge_calls(std::span<const CallInputs* const> calls);

/// How the outputs' shapes depend on those of the inputs.
struct OutputForm {
  static constexpr int64_t kLength = -1;  ///< The size of an axis that is as long as the inputs.

  /// Whether this form holds for a padded batch too. An axis can seem fixed between close lengths,
  /// as after a stride, so it is trusted only from `least_length` up to where it changes.
  bool covers(const CallInputs& shortest, const CallInputs& merged,
              const c10::IValue& merged_output) const;

  std::vector<std::vector<int64_t>> sample_shapes;  ///< For each tensor, without its first axis.
  int64_t least_length = 0;
};

/// Infers the form from the outputs for one call and for a batch. Throws unless their shapes differ
/// just as those of the inputs do.
OutputForm compare_outputs(const CallInputs& alone, const c10::IValue& alone_output,
                           const CallInputs& merged, const c10::IValue& merged_output);

/// Copies each call's part of the output. `form` is null if none was padded. Throws if a tensor
/// does not have their samples along its first axis.
std::vector<c10::IValue> share_out(const c10::IValue& output,
                                   std::span<const CallInputs* const> calls,
                                   const OutputForm* form);

}  // namespace torchsmash
