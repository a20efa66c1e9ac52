#include "torchsmash/model/inference.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/batch_fitting.h"
#include "torchsmash/model/layers.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {

namespace {

/// The items of a tuple, list or dict, with their names.
std::vector<std::pair<std::string, c10::IValue>> members_of(const c10::IValue& value) {
  std::vector<std::pair<std::string, c10::IValue>> items;
  if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) {
      items.emplace_back(item.key().isString() ? item.key().toStringRef() : c10::str(item.key()),
                         item.value());
    }
  } else if (value.isTuple() || value.isList()) {
    const auto schema = value.isTuple() ? value.toTupleRef().type()->schema() : nullptr;
    for (const c10::IValue& item :
         value.isTuple() ? value.toTupleRef().elements().asArrayRef() : value.toListRef()) {
      items.emplace_back(
          schema ? schema->arguments()[items.size()].name() : std::to_string(items.size()), item);
    }
  }
  return items;
}

void flatten(const c10::IValue& value, const std::string& path,
             std::vector<std::pair<std::string, at::Tensor>>& tensors) {
  if (value.isTensor() && value.toTensor().defined()) tensors.emplace_back(path, value.toTensor());
  for (const auto& [name, item] : members_of(value))
    flatten(item, path.empty() ? name : fmt::format("{}.{}", path, name), tensors);
}

}  // namespace

std::vector<std::pair<std::string, at::Tensor>> tensors_in(const c10::IValue& output) {
  std::vector<std::pair<std::string, at::Tensor>> tensors;
  flatten(output, "", tensors);
  return tensors;
}

at::Tensor select_output(const Model& model, const c10::IValue& output) {
  const auto tensors = tensors_in(output);
  if (tensors.empty()) fail("{} returns no tensor", model.name());
  const std::string& wanted = model.selected_output();
  std::vector<std::string> paths;
  for (const auto& [path, tensor] : tensors) {
    if (path == (wanted.empty() ? "logits" : wanted)) return tensor;
    paths.push_back(path);
  }
  if (wanted.empty()) return tensors[0].second;
  if (output.isTensor())
    fail("{} returns one tensor, so there is no {:?} to select", model.name(), wanted);
  fail_unknown("output", wanted, paths);
}

at::Device device_of(const Model& model) {
  const std::vector<ModuleTensor> tensors = tensors_of(model);
  return tensors.empty() ? at::kCPU : tensors[0].tensor().device();
}

InferenceScope::InferenceScope(const Model& model) : model_(model), device_(device_of(model)) {
  for (const ModuleTensor& entry : tensors_of(model)) {
    const at::Tensor& tensor = entry.tensor();
    if (!entry.is_parameter && tensor.layout() == at::kStrided && !is_packed(tensor))
      buffers_.emplace_back(tensor, tensor.clone());
  }
  restore_modes_ = model.backend().enter_eval_mode();
}

InferenceScope::~InferenceScope() {
  for (const auto& [buffer, before] : buffers_) {
    if (buffer.sizes() != before.sizes()) {
      buffer.set_data(before);
    } else if (!buffer.is_inference() && !buffer.equal(before)) {
      buffer.copy_(before);
    }
  }
  restore_modes_();
}

std::vector<at::Tensor> InferenceScope::placed(std::vector<at::Tensor> inputs) const {
  for (at::Tensor& input : inputs) {
    if (!device_.is_cpu() && input.defined() && input.is_cpu()) input = input.to(device_);
  }
  return inputs;
}

c10::IValue InferenceScope::run(const std::vector<at::Tensor>& inputs) const {
  try {
    return call_in_fitting_batches(model_, placed(inputs));
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    if (model_.backend().runs_user_code() && dynamic_cast<const c10::Error*>(&error) == nullptr)
      throw;
    std::vector<std::vector<int64_t>> shapes;
    shapes.reserve(inputs.size());
    for (const at::Tensor& input : inputs) {
      if (input.defined()) shapes.push_back(input.sizes().vec());
    }
    fail("{} fails on inputs of shape {}: {}", model_.name(), fmt::join(shapes, ", "),
         cause_of(error));
  }
}

void run_with_cache(const Model& model, const InferenceScope& scope,
                    const std::vector<at::Tensor>& inputs) {
  Autoregressive::Step sequence;
  if (Autoregressive* generator = model.backend().autoregressive();
      generator != nullptr && inputs.size() == 1) {
    sequence = generator->start_sequence();
    sequence(scope.placed(inputs)[0]);
  }
  scope.run(inputs);
}

}  // namespace torchsmash
