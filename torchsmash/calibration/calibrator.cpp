#include "torchsmash/calibration/calibrator.h"

#include <thread>

#include "torchsmash/base/fail.h"
#include "torchsmash/calibration/free_memory.h"

namespace torchsmash {
namespace {

using Clock = std::chrono::steady_clock;

/// The number of batches that show how the model calls its layers. A single one is run twice.
constexpr int64_t kProbeBatches = 2;

/// The most bytes of inputs that one pass may record, unless a single layer has more.
constexpr int64_t kRecordedBytes = int64_t{1} << 30U;

struct RunningBatch {
  int64_t index;
  Padding padding;
};

// NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables)
thread_local const RunningBatch* batch_of_this_thread = nullptr;

/// Returns nothing unless the use multiplies the layer's whole rows.
std::optional<LayerCall> call_of(const Layer& layer, const WeightUse& use) {
  if (use.output_axis != layer.usage.output_axis || !use.input.defined()) return std::nullopt;
  if (use.kind == WeightUse::Kind::kMatmul && use.fusable) return LayerCall{use.input};
  // Each row of a grouped transposed convolution spans several outputs.
  if (use.geometry == nullptr || (use.geometry->transposed && use.geometry->groups > 1))
    return std::nullopt;
  return LayerCall{.input = use.input, .geometry = *use.geometry};
}

/// A tensor and its version counter. It keeps the address from being reused, but frees the values.
using WeakIdentity =
    std::pair<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>, int64_t>;

WeakIdentity weak_identity_of(const at::Tensor& x) {
  return {WeakIdentity::first_type(x.getIntrusivePtr()), x._version()};
}

double norm_of(const at::Tensor& input) {
  return input.to(at::kFloat).nan_to_num(0, 0, 0).norm().item<double>();
}

}  // namespace

Calibrator::Calibrator(const Model& model, const std::vector<Layer>& layers, const DataModule& data,
                       Calibration calibration)
    : model_(model),
      layers_(layers),
      data_(data.spread(kMaxBatches)),
      settings_(std::move(calibration)),
      share_(settings_.collectives.share_of(data_.size())),
      as_float32_(model, data.batch(0).inputs, ScopedFloat32::When::kOnUse),
      scope_(model),
      importance_(layers.size()),
      input_bytes_(layers.size()),
      is_repeated_(layers.size()),
      first_readers_(layers.size()),
      is_unsuited_(layers.size()) {
  if (data.size() > kMaxBatches) {
    warnings_.push_back(
        fmt::format("calibrated on {} of the {} batches, evenly spread; larger batches would use "
                    "more of the data",
                    kMaxBatches, data.size()));
  }
  weigh_data();
  for (size_t i = 0; i < layers.size(); ++i) {
    if (!settings_.is_wanted[i] && settings_.stand_ins[i] == nullptr) continue;
    for (const at::Tensor& holder : layers[i].holders)
      observers_.emplace_back(holder, [this, i](const WeightUse& use) { observe(i, use); });
  }
  // All processes probe the same batches, but a random model or a slow machine could make them
  // differ.
  const std::string obstacle = std::ranges::max(settings_.collectives.gather(probe()));
  if (!obstacle.empty()) {
    warnings_.push_back(fmt::format(
        "the model {}, so its layers were calibrated many at a time, and no drift was corrected",
        obstacle));
  }
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (settings_.is_wanted[i] && (!obstacle.empty() || settings_.collectives.any(is_repeated_[i])))
      to_record_.push_back(i);
  }
}

void Calibrator::weigh_data() {
  if (std::ranges::count(settings_.is_loss_aware, true) == 0) return;
  Importance found = find_importance(model_, scope_, layers_, settings_.is_loss_aware, data_,
                                     settings_.collectives, settings_.progress);
  importance_ = std::move(found.layers);
  release_free_memory();
  if (found.obstacle.empty()) return;
  warnings_.push_back(fmt::format("the calibration is not loss-aware: {}", found.obstacle));
}

void Calibrator::add_weights(size_t layer, int64_t batch, size_t number, LayerCall& call) const {
  const at::Tensor weights = importance_[layer].of_call(batch, number);
  if (!weights.defined() || weights.numel() == 0) return;
  // With gradients, a model may take another path, or route its tokens differently.
  const auto positions = [&](const at::Tensor& x) {
    return x.sizes().slice(0, call.geometry ? 1 : x.dim() - 1);
  };
  if (positions(weights) == positions(call.input)) call.weights = weights;
}

// First come the layers whose inputs must be recorded, then those at which the calls can stop in
// lockstep, and last those that the data never reached.
std::optional<Calibrator::Ready> Calibrator::next() {
  if (recorded_.empty() && !to_record_.empty()) record_some_layers();
  if (!recorded_.empty()) {
    const auto first = recorded_.extract(recorded_.begin());
    return ready(first.key(), first.mapped());
  }
  const size_t left = std::ranges::find(settings_.is_wanted, true) - settings_.is_wanted.begin();
  if (left < layers_.size() && !has_lockstep_ended_) {
    if (!lockstep_)
      lockstep_.emplace(share_.count, settings_.with_reference,
                        [this](int64_t batch) { call_model(share_.first + batch); });
    if (const std::optional<Lockstep::Stop> stop = lockstep_->next(settings_.collectives))
      return ready(stop->layer, stop->calls);
  }
  has_lockstep_ended_ = true;
  lockstep_.reset();
  if (left == layers_.size()) return std::nullopt;
  if (is_unsuited_[left])
    warnings_.push_back(
        fmt::format("'{}' is a grouped transposed convolution, which no data can calibrate",
                    layers_[left].name()));
  return ready(left, {});
}

Calibrator::Ready Calibrator::ready(size_t layer, const std::vector<LayerCall>& calls) {
  std::vector<InputIdentity> identities;
  bool is_known = true;
  for (const LayerCall& call : calls) {
    for (const at::Tensor& x : {call.input, call.reference, call.weights}) {
      if (!x.defined()) continue;
      is_known = is_known && !call.geometry && !x.is_inference();
      identities.emplace_back(x.getIntrusivePtr(), x.is_inference() ? 0 : x._version());
    }
  }
  if (settings_.collectives.any(!inputs_ || !is_known || identities != identities_)) {
    inputs_.emplace(calls, layers_[layer].tensor().sizes().slice(2).vec(), settings_.collectives);
  } else {
    inputs_->mark_reused();
  }
  inputs_->set_row_importance(importance_[layer].rows);
  identities_ = std::move(identities);
  release_free_memory();  // The previous layer's inputs were freed just now.
  settings_.is_wanted[layer] = false;
  return {layer, *inputs_, first_readers_[layer].value_or(layer)};
}

void Calibrator::observe(size_t index, const WeightUse& use) {
  const std::optional<Lockstep::Side> side = Lockstep::side_of_this_thread();
  if (std::optional<LayerCall> call =
          settings_.is_wanted[index] ? call_of(layers_[index], use) : std::nullopt) {
    const Padding& padding = side ? batch_of_this_thread->padding : recorded_padding_;
    const at::IntArrayRef sizes = call->input.sizes();
    call->is_real = !call->geometry     ? padding.flags_for(sizes.slice(0, sizes.size() - 1))
                    : sizes.size() == 3 ? padding.flags_for({sizes[0], sizes[2]})
                                        : at::Tensor();
    if (side) {
      add_weights(index, batch_of_this_thread->index, 0, *call);
      Lockstep::stop_at(index, *std::move(call));
    } else if (recorder_) {
      const std::scoped_lock lock(mutex_);
      recorder_(index, *call);
    }
  } else if (settings_.is_wanted[index] && use.geometry != nullptr) {
    is_unsuited_[index] = true;
  }
  if (side != Lockstep::Side::kFloat) use.stand_in = settings_.stand_ins[index];
}

void Calibrator::call_model(int64_t index) const {
  const Batch batch = data_.batch(index % data_.size());
  const RunningBatch running{index, Padding(model_, batch)};
  batch_of_this_thread = &running;
  scope_.run(batch.inputs);
}

void Calibrator::record(int64_t index, Recorder recorder) {
  const Batch batch = data_.batch(index % data_.size());
  recorded_padding_ = Padding(model_, batch);
  recorder_ = std::move(recorder);
  scope_.run(batch.inputs);
  recorder_ = nullptr;
}

std::string Calibrator::probe() {
  const std::thread::id own = std::this_thread::get_id();
  const Clock::time_point start = Clock::now();
  bool has_threads = false;
  std::vector<double> norms(layers_.size());
  for (int64_t batch = 0; batch < kProbeBatches; ++batch) {
    std::vector<bool> is_seen(layers_.size());
    std::map<WeakIdentity, size_t> readers;
    record(batch, [&](size_t i, const LayerCall& call) {
      has_threads = has_threads || std::this_thread::get_id() != own;
      is_repeated_[i] = is_repeated_[i] || is_seen[i];
      is_seen[i] = true;
      if (call.geometry && !call.input.is_inference())
        first_readers_[i] = readers.try_emplace(weak_identity_of(call.input), i).first->second;
      input_bytes_[i] += static_cast<int64_t>(call.input.nbytes()) * data_.size() / kProbeBatches;
      norms[i] += norm_of(call.input);
    });
  }
  if (has_threads) return "runs layers on threads of its own";
  return try_lockstep(norms, 10 * (Clock::now() - start) + std::chrono::seconds(2));
}

std::string Calibrator::try_lockstep(const std::vector<double>& norms, Clock::duration patience) {
  Lockstep lockstep(
      kProbeBatches, /*with_reference=*/false, [this](int64_t batch) { call_model(batch); },
      patience);
  std::vector<double> missing = norms;
  while (const std::optional<Lockstep::Stop> stop = lockstep.next()) {
    for (const LayerCall& call : stop->calls) missing[stop->layer] -= norm_of(call.input);
  }
  if (lockstep.is_stuck()) return "lets only one call run at a time";
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (std::abs(missing[i]) > 1e-5 * norms[i]) return "keeps state between calls, or is random";
  }
  return "";
}

void Calibrator::record_some_layers() {
  for (int64_t bytes = 0; !to_record_.empty(); to_record_.pop_front()) {
    bytes += settings_.collectives.max(input_bytes_[to_record_.front()]);
    if (bytes > kRecordedBytes && !recorded_.empty()) break;
    recorded_[to_record_.front()];
  }
  for (int64_t batch = 0; batch < share_.count; ++batch) {
    std::vector<size_t> calls(layers_.size());
    record(share_.first + batch, [&](size_t i, const LayerCall& call) {
      if (!recorded_.contains(i)) return;
      recorded_[i].push_back(
          {.input = call.input.clone(), .geometry = call.geometry, .is_real = call.is_real});
      add_weights(i, share_.first + batch, calls[i]++, recorded_[i].back());
    });
  }
}

}  // namespace torchsmash
