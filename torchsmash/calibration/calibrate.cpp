#include "torchsmash/calibration/calibrate.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "torchsmash/calibration/lockstep.h"
#include "torchsmash/fail.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/padding.h"
#include "torchsmash/model/widened.h"
#include "torchsmash/weights/observer.h"

namespace torchsmash {
namespace {

using Clock = std::chrono::steady_clock;

/// The batches that show how the model calls its layers. A single one serves twice.
constexpr int64_t kSurveyBatches = 2;

/// The inputs that one pass may record, unless a single layer has more.
constexpr int64_t kRecordedBytes = int64_t{1} << 30U;

// NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables)
thread_local const Padding* padding_of_this_thread = nullptr;

/// Nothing unless the use multiplies the layer's whole rows.
std::optional<LayerCall> call_of(const Layer& layer, const WeightUse& use) {
  if (use.output_axis != layer.usage.output_axis || !use.input.defined()) return std::nullopt;
  if (use.kind == WeightUse::Kind::kProduct && use.fusable) return LayerCall{use.input};
  // Each row of a grouped transposed convolution spans several outputs.
  if (use.geometry == nullptr || (use.geometry->transposed && use.geometry->groups > 1))
    return std::nullopt;
  return LayerCall{.input = use.input, .geometry = *use.geometry};
}

double norm_of(const at::Tensor& input) {
  return input.to(at::kFloat).nan_to_num(0, 0, 0).norm().item<double>();
}

/// glibc would keep much of what the calls' threads have freed.
void release_free_memory() {
#ifdef __GLIBC__
  ::malloc_trim(0);
#endif
}

/// Recognizes the inputs of the last layer, as query, key and value share theirs.
class SharedInputs {
 public:
  const LayerInputs& of(const std::vector<LayerCall>& calls, std::vector<int64_t> kernel,
                        const Peers& peers) {
    std::vector<Identity> identities;
    bool is_known = true;
    for (const LayerCall& call : calls) {
      for (const at::Tensor& x : {call.input, call.reference}) {
        if (!x.defined()) continue;
        is_known = is_known && !call.geometry && !x.is_inference();
        identities.emplace_back(x.getIntrusivePtr(), x.is_inference() ? 0 : x._version());
      }
    }
    if (peers.any(!inputs_ || !is_known || identities != identities_))
      inputs_.emplace(calls, std::move(kernel), peers);
    identities_ = std::move(identities);
    return *inputs_;
  }

 private:
  using Identity =
      std::pair<c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>, int64_t>;

  std::vector<Identity> identities_;
  std::optional<LayerInputs> inputs_;
};

class Calibrator {
 public:
  Calibrator(const Model& model, const std::vector<Layer>& layers, DataModule data,
             Calibration calibration)
      : model_(model),
        layers_(layers),
        data_(std::move(data)),
        plan_(std::move(calibration)),
        share_(plan_.peers.share_of(data_.size())),
        scope_(model),
        input_bytes_(layers.size()),
        is_repeated_(layers.size()),
        is_unsuited_(layers.size()) {
    for (size_t i = 0; i < layers.size(); ++i) {
      if (!plan_.is_wanted[i] && plan_.stand_ins[i] == nullptr) continue;
      for (const at::Tensor& holder : layers[i].holders)
        observers_.emplace_back(holder, [this, i](const WeightUse& use) { observe(i, use); });
    }
  }

  void run(std::vector<std::string>& warnings) {
    // All survey the same batches, but a random model or a slow machine could make them differ.
    const std::string obstacle = std::ranges::max(plan_.peers.gather(survey()));
    if (!obstacle.empty()) {
      warnings.push_back(fmt::format(
          "the model {}, so its layers were calibrated many at a time, and no drift was corrected",
          obstacle));
    }
    std::vector<size_t> apart;
    for (size_t i = 0; i < layers_.size(); ++i) {
      if (plan_.is_wanted[i] && (!obstacle.empty() || plan_.peers.any(is_repeated_[i])))
        apart.push_back(i);
    }
    for (auto rest = std::span(apart); !rest.empty();)
      rest = rest.subspan(compress_from_record(rest));
    compress_in_lockstep();
    for (size_t i = 0; i < layers_.size(); ++i) {
      if (!plan_.is_wanted[i]) continue;
      if (is_unsuited_[i])
        warnings.push_back(
            fmt::format("'{}' is a grouped transposed convolution, which no data can calibrate",
                        layers_[i].name()));
      compress(i, {});
    }
  }

 private:
  using Recorder = std::function<void(size_t, const LayerCall&)>;

  void observe(size_t index, const WeightUse& use) {
    const std::optional<Lockstep::Side> side = Lockstep::side_of_this_thread();
    if (std::optional<LayerCall> call =
            plan_.is_wanted[index] ? call_of(layers_[index], use) : std::nullopt) {
      const Padding& padding = side ? *padding_of_this_thread : recorded_padding_;
      const at::IntArrayRef sizes = call->input.sizes();
      call->is_real = !call->geometry     ? padding.flags_for(sizes.slice(0, sizes.size() - 1))
                      : sizes.size() == 3 ? padding.flags_for({sizes[0], sizes[2]})
                                          : at::Tensor();
      if (side) {
        Lockstep::stop_at(index, *std::move(call));
      } else if (recorder_) {
        const std::scoped_lock lock(mutex_);
        recorder_(index, *call);
      }
    } else if (plan_.is_wanted[index] && use.geometry != nullptr) {
      is_unsuited_[index] = true;
    }
    if (side != Lockstep::Side::kFloat) use.stand_in = plan_.stand_ins[index];
  }

  /// For `Lockstep`, which gives each call a thread.
  void call_model(int64_t index) const {
    const Batch batch = data_.batch(index % data_.size());
    const Padding padding(model_, batch);
    padding_of_this_thread = &padding;
    scope_.run(batch.inputs);
  }

  void record(int64_t index, Recorder recorder) {
    const Batch batch = data_.batch(index % data_.size());
    recorded_padding_ = Padding(model_, batch);
    recorder_ = std::move(recorder);
    scope_.run(batch.inputs);
    recorder_ = nullptr;
  }

  /// Finds the layers that one call uses more than once, and what keeps calls from taking turns.
  std::string survey() {
    const std::thread::id own = std::this_thread::get_id();
    const Clock::time_point start = Clock::now();
    bool has_threads = false;
    std::vector<double> norms(layers_.size());
    for (int64_t batch = 0; batch < kSurveyBatches; ++batch) {
      std::vector<bool> is_seen(layers_.size());
      record(batch, [&](size_t i, const LayerCall& call) {
        has_threads = has_threads || std::this_thread::get_id() != own;
        is_repeated_[i] = is_repeated_[i] || is_seen[i];
        is_seen[i] = true;
        input_bytes_[i] +=
            static_cast<int64_t>(call.input.nbytes()) * data_.size() / kSurveyBatches;
        norms[i] += norm_of(call.input);
      });
    }
    if (has_threads) return "runs layers on threads of its own";
    return rehearse(norms, 10 * (Clock::now() - start) + std::chrono::seconds(2));
  }

  /// When the survey's batches take turns, each layer's inputs must have the same norms as before.
  std::string rehearse(const std::vector<double>& norms, Clock::duration patience) {
    Lockstep lockstep(
        kSurveyBatches, /*with_reference=*/false, [this](int64_t batch) { call_model(batch); },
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

  /// Compresses as many of the first layers as one pass can record, and returns their number.
  size_t compress_from_record(std::span<const size_t> layers) {
    std::map<size_t, std::vector<LayerCall>> recorded;
    int64_t bytes = 0;
    for (const size_t i : layers) {
      bytes += plan_.peers.max(input_bytes_[i]);
      if (bytes > kRecordedBytes && !recorded.empty()) break;
      recorded[i];
    }
    for (int64_t batch = 0; batch < share_.count; ++batch) {
      record(share_.first + batch, [&](size_t i, const LayerCall& call) {
        if (recorded.contains(i))
          recorded[i].push_back(
              {.input = call.input.clone(), .geometry = call.geometry, .is_real = call.is_real});
      });
    }
    for (auto& [i, calls] : recorded) compress(i, std::exchange(calls, {}));
    return recorded.size();
  }

  void compress_in_lockstep() {
    const auto has_work = [this] { return std::ranges::count(plan_.is_wanted, true) > 0; };
    if (!has_work()) return;
    Lockstep lockstep(share_.count, plan_.with_reference,
                      [this](int64_t batch) { call_model(share_.first + batch); });
    while (has_work()) {
      const std::optional<Lockstep::Stop> stop = lockstep.next(plan_.peers);
      if (!stop) break;
      compress(stop->layer, stop->calls);
    }
  }

  void compress(size_t index, const std::vector<LayerCall>& calls) {
    const LayerInputs& inputs =
        shared_.of(calls, layers_[index].tensor().sizes().slice(2).vec(), plan_.peers);
    release_free_memory();  // Only now are the last layer's inputs among it.
    plan_.stand_ins[index] = plan_.compress(index, inputs);
    plan_.is_wanted[index] = false;
  }

  const Model& model_;
  const std::vector<Layer>& layers_;
  DataModule data_;
  Calibration plan_;
  Peers::Share share_;
  InferenceScope scope_;
  std::vector<int64_t> input_bytes_;  ///< Of each layer over all batches, going by the survey.
  std::vector<bool> is_repeated_;
  std::vector<std::atomic<bool>> is_unsuited_;  ///< It has a convolution that `call_of` refuses.
  SharedInputs shared_;
  Recorder recorder_;
  Padding recorded_padding_;
  std::mutex mutex_;
  std::deque<ScopedObserver> observers_;
};

}  // namespace

std::vector<std::string> calibrate(const Model& model, const std::vector<Layer>& layers,
                                   const DataModule& data, Calibration calibration) {
  std::vector<std::string> warnings;
  if (data.size() > kMostBatches) {
    warnings.push_back(
        fmt::format("calibrated on {} of the {} batches, evenly spread; larger batches would use "
                    "more of the data",
                    kMostBatches, data.size()));
  }
  const Widened widened(model, data.batch(0).inputs, Widened::When::kOnUse);
  Calibrator(model, layers, data.spread(kMostBatches), std::move(calibration)).run(warnings);
  return warnings;
}

}  // namespace torchsmash
