#include <deque>
#include <mutex>

#include "torchsmash/base/fail.h"
#include "torchsmash/calibration/statistics.h"
#include "torchsmash/model/selection.h"
#include "torchsmash/model/working_copy.h"
#include "torchsmash/weights/dispatch/observer.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {
namespace {

at::Tensor after_thresholds(const at::Tensor& input, const at::Tensor& weight) {
  const std::shared_ptr<const PackedWeight>& packed = source_of(weight)->packed;
  if (packed == nullptr || !packed->transform().thresholds.defined()) return input;
  return input.masked_fill(input.to(at::kFloat).abs() < packed->transform().thresholds, 0);
}

}  // namespace

struct InputObserver::State {
  State(const Model& model, Callback given) : working(model), callback(std::move(given)) {}

  WorkingCopy working;
  Callback callback;
  std::recursive_mutex mutex;  // The model may run branches on threads of its own.
  std::deque<ScopedObserver> observers;
};

InputObserver::InputObserver(const Model& model, Callback callback, const TargetModules& targets)
    : state_(std::make_unique<State>(model, std::move(callback))) {
  if (!state_->callback) fail("the observer's callback is empty");
  const std::vector<Layer> layers = find_layers(state_->working.model());
  const std::vector<bool> chosen = select(layers, targets);
  for (size_t i = 0; i < layers.size(); ++i) {
    if (!chosen[i] || !layers[i].is_parameter || !never_compressed(layers[i].tensor()).empty())
      continue;
    for (const at::Tensor& holder : layers[i].holders) {
      state_->observers.emplace_back(
          holder, [state = state_.get(), holder, name = layers[i].path()](const WeightUse& use) {
            if (use.kind != WeightUse::Kind::kMatmul && use.geometry == nullptr) return;
            const at::Tensor input = use.geometry == nullptr ? use.input : use.input.movedim(1, -1);
            const std::scoped_lock lock(state->mutex);
            state->callback(name, after_thresholds(input, holder));
          });
    }
  }
}

InputObserver::~InputObserver() = default;

const Model& InputObserver::model() const { return state_->working.model(); }

}  // namespace torchsmash
