// Sequential calibration for any model: each layer gets the inputs that the compressed layers
// before it produce.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "torchsmash/calibration/importance.h"
#include "torchsmash/calibration/layer_inputs.h"
#include "torchsmash/calibration/lockstep.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/layers.h"
#include "torchsmash/model/padding.h"
#include "torchsmash/model/scoped_float32.h"
#include "torchsmash/weights/dispatch/observer.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash {

/// The most batches that are calibrated on. Each holds its activations and a thread until the end.
/// The papers use the same number.
inline constexpr int64_t kMaxBatches = 128;

/// The settings of a `Calibrator`. The vectors have an item for each layer.
struct Calibration {
  std::vector<bool> is_wanted;

  /// The packed weight that replaces each layer's from the start, or null to use its own.
  std::vector<std::shared_ptr<const PackedWeight>> stand_ins;

  /// Whether the float model runs alongside, for `LayerCall::reference`.
  bool with_reference = false;

  /// Each process runs its share of the batches, and all reach the layers in the same order.
  Collectives collectives = {};

  /// The wanted layers whose inputs are weighted by their importance. It may be empty.
  std::vector<bool> is_loss_aware = {};
  ProgressCallback progress = {};
};

/// Runs the model, and yields the wanted layers one by one with their inputs. The destructor
/// restores the model.
class Calibrator {
 public:
  /// `model` and `layers` must outlive this.
  Calibrator(const Model& model, const std::vector<Layer>& layers, const DataModule& data,
             Calibration calibration);

  struct Ready {
    size_t layer;
    const LayerInputs& inputs;  ///< Valid until `next`. Empty if the data never reached the layer.
    size_t first_reader;  ///< The first convolution that reads the same image, or else `layer`.
  };

  /// Returns nothing once every wanted layer has been yielded.
  std::optional<Ready> next();

  /// Makes the later layers get their inputs from `weight`, or with null from the float weight.
  void set_stand_in(size_t layer, std::shared_ptr<const PackedWeight> weight) {
    settings_.stand_ins[layer] = std::move(weight);
  }

  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  /// A tensor and its version counter.
  using InputIdentity =
      std::pair<c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>, int64_t>;
  using Recorder = std::function<void(size_t, const LayerCall&)>;

  void weigh_data();

  /// Adds its weights to a layer's call of that number within a batch.
  void add_weights(size_t layer, int64_t batch, size_t number, LayerCall& call) const;

  Ready ready(size_t layer, const std::vector<LayerCall>& calls);
  void observe(size_t index, const WeightUse& use);

  /// Runs one batch for `Lockstep`, which gives each call a thread.
  void call_model(int64_t index) const;
  void record(int64_t index, Recorder recorder);

  /// Finds the layers that one call uses more than once, and those that read one image. Returns the
  /// reason why calls cannot run in lockstep, or an empty string.
  std::string probe();

  /// Checks that each layer's inputs have the same norms when the probed batches run in lockstep.
  std::string try_lockstep(const std::vector<double>& norms,
                           std::chrono::steady_clock::duration patience);

  /// Records as many of the first layers in `to_record_` as one pass has memory for.
  void record_some_layers();

  const Model& model_;
  const std::vector<Layer>& layers_;
  DataModule data_;
  Calibration settings_;
  Collectives::Share share_;
  ScopedFloat32 as_float32_;
  InferenceScope scope_;
  std::vector<std::string> warnings_;
  std::vector<LayerImportance> importance_;
  std::vector<int64_t> input_bytes_;  ///< Each layer's inputs over all batches, going by the probe.
  std::vector<bool> is_repeated_;
  std::vector<std::optional<size_t>> first_readers_;
  std::vector<std::atomic<bool>> is_unsuited_;  ///< It has a convolution that `call_of` refuses.
  /// The last layer's inputs. The next layer reuses their statistics if it reads the same tensors,
  /// as the query, key and value projections do.
  std::optional<LayerInputs> inputs_;
  std::vector<InputIdentity> identities_;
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
