#include "torchsmash/model/inference.h"

#include <ATen/CPUGeneratorImpl.h>

#include <mutex>

#include "torchsmash/fail.h"

namespace torchsmash {

InferenceScope::InferenceScope(const Model& model) : model_(model) {
  model.module().apply([&](torch::nn::Module& m) { modes_.emplace_back(&m, m.is_training()); });
  for (const at::Tensor& buffer : model.module().buffers()) {
    if (buffer.layout() == at::kStrided) buffers_.emplace_back(buffer, buffer.clone());
  }
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  random_state_ = generator.get_state();
  model.module().eval();
}

InferenceScope::~InferenceScope() {
  for (const auto& [buffer, before] : buffers_) {
    if (buffer.sizes() != before.sizes()) {
      buffer.set_data(before);
    } else if (!buffer.is_inference() && !buffer.equal(before)) {
      buffer.copy_(before);
    }
  }
  // Parents come first, and `train` sets their children too.
  for (const auto& [module, training] : modes_) {
    if (module->is_training() != training) module->train(training);
  }
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(random_state_);
}

c10::IValue InferenceScope::run(const std::vector<at::Tensor>& inputs) const {
  try {
    return model_.forward(inputs);
  } catch (const c10::Error& error) {
    std::vector<std::vector<int64_t>> shapes;
    shapes.reserve(inputs.size());
    for (const at::Tensor& input : inputs) shapes.push_back(input.sizes().vec());
    fail("{} fails on inputs of shape {}: {}", model_.name(), fmt::join(shapes, ", "),
         first_line(error));
  }
}

}  // namespace torchsmash
