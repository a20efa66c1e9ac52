#pragma once

#include <ATen/core/ivalue.h>

#include <concepts>
#include <cstdint>
#include <vector>

namespace torchsmash {

/// Reuses the output of a part of a model that is called step after step, as a diffusion U-Net is.
/// Put everything that feeds only that part inside the call:
///
///     h = deep_([&](const at::Tensor& x) { return up(middle(down(x))); }, h);
///
/// A cache serves one sample at a time, so each thread needs its own.
class StepCache {
 public:
  /// The part runs in one call of every `interval`.
  explicit StepCache(int64_t interval = 3);

  /// `part` is a callable, a module holder or a pointer to a module. It returns a tensor, or a
  /// tuple or vector of them. It also runs whenever the shape of a tensor among `arguments` has
  /// changed.
  template <typename Part, typename... Arguments>
  auto operator()(Part&& part, const Arguments&... arguments) {
    const auto run = [&] {
      if constexpr (requires { part->forward(arguments...); }) {
        return part->forward(arguments...);
      } else {
        return part(arguments...);
      }
    };
    std::vector<std::vector<int64_t>> shapes;
    (add_shape(shapes, arguments), ...);
    if (take_step(shapes)) return stored_.deepcopy().template to<decltype(run())>();
    auto result = run();
    store(c10::IValue(result), std::move(shapes));
    return result;
  }

  /// Call this between samples.
  void reset();

 private:
  template <typename Argument>
  static void add_shape(std::vector<std::vector<int64_t>>& shapes, const Argument& argument) {
    if constexpr (std::same_as<Argument, at::Tensor>) shapes.push_back(argument.sizes().vec());
  }

  /// Returns whether this call is a cache hit, and if so counts the step.
  bool take_step(const std::vector<std::vector<int64_t>>& shapes);
  void store(const c10::IValue& output, std::vector<std::vector<int64_t>> shapes);

  int64_t interval_;
  int64_t age_ = 0;
  std::vector<std::vector<int64_t>> shapes_;
  c10::IValue stored_;
};

}  // namespace torchsmash
