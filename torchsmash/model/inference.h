#pragma once

#include <ATen/core/grad_mode.h>

#include <utility>
#include <vector>

#include "torchsmash/model/model.h"
#include "torchsmash/model/private_randomness.h"

namespace torchsmash {

/// Runs a model in eval mode without gradients, and afterwards restores each module's mode, the
/// buffers and TorchScript's attributes. Its random draws leave the default generator alone.
class InferenceScope {
 public:
  explicit InferenceScope(const Model& model);
  InferenceScope(const InferenceScope&) = delete;
  InferenceScope& operator=(const InferenceScope&) = delete;
  ~InferenceScope();

  /// Moves the CPU tensors among `inputs` to the model's device.
  std::vector<at::Tensor> placed(std::vector<at::Tensor> inputs) const;

  /// Runs the model on the placed inputs, in batches that it takes. An error from LibTorch is
  /// rethrown as one line, with the inputs' shapes.
  c10::IValue run(const std::vector<at::Tensor>& inputs) const;

 private:
  const Model& model_;
  at::Device device_;
  std::function<void()> restore_modes_;
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers_;  ///< Each buffer, with a copy.
  PrivateRandomness randomness_;
  at::NoGradGuard no_grad_;
};

/// Runs the model while it holds the KV cache of the same tokens, if it is `Autoregressive`.
void run_with_cache(const Model& model, const InferenceScope& scope,
                    const std::vector<at::Tensor>& inputs);

/// Returns the device of the model's first tensor.
at::Device device_of(const Model& model);

/// Every tensor in a model's output, in order, with the path that selects it.
std::vector<std::pair<std::string, at::Tensor>> tensors_in(const c10::IValue& output);

/// The tensor in a model's output that `Model::selected_output` names.
at::Tensor select_output(const Model& model, const c10::IValue& output);

}  // namespace torchsmash
