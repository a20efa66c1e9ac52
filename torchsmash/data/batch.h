#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <functional>
#include <string_view>
#include <vector>

namespace torchsmash {

/// A label that is not scored, as in PyTorch's losses.
inline constexpr int64_t kIgnoredLabel = -100;

/// The inputs of one model call, and their labels. The first axis is the batch axis.
struct Batch {
  std::vector<at::Tensor> inputs;
  at::Tensor labels;  ///< May be undefined.
};

/// A collate function, which combines samples without a batch axis into a batch.
class Collate {
 public:
  using Function = std::function<Batch(const std::vector<Batch>&)>;

  /// Selects a built-in function: `stack`, `pad`, `pad_and_mask` or `text_generation`. See
  /// docs/data.md.
  template <std::convertible_to<std::string_view> Name>
  Collate(const Name& name) : function_(named(name)) {}

  template <std::invocable<const std::vector<Batch>&> F>
  Collate(F function) : function_(std::move(function)) {}

  Batch apply(const std::vector<Batch>& samples) const { return function_(samples); }

 private:
  static Function named(std::string_view name);

  Function function_;
};

namespace detail {

/// Extracts the single sample from the result of a `torch::data` dataset, which is a list of
/// examples or a stacked example.
template <typename Examples>
Batch sample_of(const Examples& examples) {
  if constexpr (requires { examples.front().target; }) {
    return {{examples.front().data}, examples.front().target};
  } else if constexpr (requires { examples.front().data; }) {
    return {{examples.front().data}, {}};
  } else if constexpr (requires { examples.target; }) {
    return {{examples.data[0]}, examples.target[0]};
  } else {
    return {{examples.data[0]}, {}};
  }
}

}  // namespace detail
}  // namespace torchsmash
