// Data and measures for the tests of algorithms that calibrate.
#pragma once

#include "tests/support/tensors.h"

namespace torchsmash::testing {

/// Inputs whose channels depend on each other and differ in size, as those of real layers do.
inline Tensor correlated(int64_t count, int64_t channels) {
  return (at::randn({count, 6}).mm(at::randn({6, channels})) + 0.5 * at::randn({count, channels})) *
         (at::rand({channels}) + 0.5);
}

inline SmashConfig config_of(const std::vector<std::string>& algorithms, const Tensor& inputs) {
  SmashConfig config;
  for (const std::string& algorithm : algorithms) config.add(algorithm);
  return config.add_data(DataModule::from_tensors(inputs));
}

/// In one batch, of which nothing is held out, for comparisons with a formula over all `inputs`.
inline SmashConfig config_on_all(const std::vector<std::string>& algorithms, const Tensor& inputs) {
  return config_of(algorithms, inputs)
      .add_data(DataModule::from_tensors(inputs, {}, inputs.size(0)));
}

inline nn::Linear linear_of(const Tensor& weight) {
  nn::Linear layer(nn::LinearOptions(weight.size(1), weight.size(0)).bias(false));
  layer->weight.set_data(weight.clone());
  return layer;
}

inline CompressedWeight stored(const Tensor& weight) { return source_of(weight)->packed->unpack(); }

inline double relative_error(const Tensor& actual, const Tensor& expected) {
  return ((actual - expected).norm() / expected.norm()).item<double>();
}

/// Calibrates a new module on the first half of `inputs`, and gives its error on the second. Each
/// call starts from the same weights.
template <typename Make>
double held_out_error(const Make& make, const std::vector<std::string>& algorithms,
                      const Tensor& inputs) {
  const at::NoGradGuard no_grad;
  at::manual_seed(2);
  auto module = make();
  const std::vector<Tensor> halves = inputs.chunk(2);
  const Tensor expected = module->forward(halves[1]);
  const Model model(module, [&](const std::vector<Tensor>& x) { return module->forward(x[0]); });
  smash(model, config_of(algorithms, halves[0]).set_strict(true));
  return relative_error(module->forward(halves[1]), expected);
}

}  // namespace torchsmash::testing
