// Gives each layer the inputs that the compressed layers before it produce, for any model.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "torchsmash/calibration/layer_inputs.h"
#include "torchsmash/calibration/lockstep.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/layers.h"
#include "torchsmash/model/padding.h"
#include "torchsmash/model/scoped_float32.h"
#include "torchsmash/weights/dispatch/observer.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// Each batch holds its activations and a thread until the end. The papers use as many.
inline constexpr int64_t kMaxBatches = 128;

/// The vectors have an item for each layer.
struct Calibration {
  std::vector<bool> is_wanted;

  /// What runs in a weight's place, from the start; null for the weight itself.
  std::vector<std::shared_ptr<const PackedWeight>> stand_ins;

  /// Whether the float model runs alongside, for `LayerCall::reference`.
  bool with_reference = false;

  /// Each runs its share of the batches, and all come to the layers in the same order.
  Collectives collectives = {};
};

/// Recognizes the inputs of the last layer, as query, key and value share theirs.
class SharedInputs {
 public:
  const LayerInputs& of(const std::vector<LayerCall>& calls, std::vector<int64_t> kernel,
                        const Collectives& collectives);

 private:
  using Identity =
      std::pair<c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>, int64_t>;

  std::vector<Identity> identities_;
  std::optional<LayerInputs> inputs_;
};

/// Runs the model, and hands out one wanted layer after another with its inputs. The model is as it
/// was once this is destroyed.
class Calibrator {
 public:
  /// `model` and `layers` must outlive this.
  Calibrator(const Model& model, const std::vector<Layer>& layers, const DataModule& data,
             Calibration calibration);

  struct Ready {
    size_t layer;
    const LayerInputs& inputs;  ///< Valid until `next`. Empty if the data never reached the layer.
  };

  /// Nothing once every wanted layer has come.
  std::optional<Ready> next();

  /// Makes the later layers get their inputs from `weight`, or with null from the float weight.
  void set_stand_in(size_t layer, std::shared_ptr<const PackedWeight> weight) {
    plan_.stand_ins[layer] = std::move(weight);
  }

  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  using Recorder = std::function<void(size_t, const LayerCall&)>;

  Ready ready(size_t layer, const std::vector<LayerCall>& calls);
  void observe(size_t index, const WeightUse& use);

  /// For `Lockstep`, which gives each call a thread.
  void call_model(int64_t index) const;
  void record(int64_t index, Recorder recorder);

  /// Finds the layers that one call uses more than once, and what keeps calls from taking turns.
  std::string probe();

  /// When the probed batches take turns, each layer's inputs must have the same norms as before.
  std::string try_lockstep(const std::vector<double>& norms,
                           std::chrono::steady_clock::duration patience);

  /// Records as many of the first layers in `to_record_` as one pass has memory for.
  void record_some_layers();

  const Model& model_;
  const std::vector<Layer>& layers_;
  DataModule data_;
  Calibration plan_;
  Collectives::Share share_;
  ScopedFloat32 as_float32_;
  InferenceScope scope_;
  std::vector<std::string> warnings_;
  std::vector<int64_t> input_bytes_;  ///< Each layer's inputs over all batches, going by the probe.
  std::vector<bool> is_repeated_;
  std::vector<std::atomic<bool>> is_unsuited_;  ///< It has a convolution that `call_of` refuses.
  SharedInputs shared_;
  std::deque<size_t> to_record_;
  std::map<size_t, std::vector<LayerCall>> recorded_;
  Recorder recorder_;
  Padding recorded_padding_;
  std::mutex mutex_;
  std::deque<ScopedObserver> observers_;
  bool has_lockstep_ended_ = false;
  std::optional<Lockstep> lockstep_;  ///< Last, as its threads use all the others.
};

}  // namespace torchsmash
