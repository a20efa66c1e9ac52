#include "torchsmash/evaluation/timing_session.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <deque>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/stopwatch.h"
#include "torchsmash/data/samples.h"

namespace torchsmash {
namespace {

/// Each scope restores the state that it found, so they must end in reverse order.
struct Scopes : std::deque<InferenceScope> {
  ~Scopes() {
    while (!empty()) pop_back();
  }
};

/// Returns a fixed matmul, whose time shows how fast the machine was during a timing.
TimedWork control_work() {
  return {[square = at::ones({256, 256}, at::kFloat)] {
    const Stopwatch watch;
    square.mm(square);
    return watch.milliseconds();
  }};
}

}  // namespace

TimingSession::TimingSession(std::vector<Model> models, DataModule data, Timings reference,
                             ProgressCallback progress)
    : models_(std::move(models)),
      data_(std::move(data)),
      reference_(std::move(reference)),
      progress_(std::move(progress)) {}

void TimingSession::time_first_calls() {
  while (first_calls_.size() < models_.size()) {
    const Model& model = models_[first_calls_.size()];
    const InferenceScope scope(model);
    first_calls_.push_back(forward_work(model, scope, data_).run());
  }
}

std::vector<Timing> TimingSession::time_all(const Pace& pace, const Workload& workload) const {
  Scopes scopes;
  const std::vector<TimedWork> works = c10::fmap(models_, [&](const Model& model) {
    return workload(model, scopes.emplace_back(model), data_);
  });
  std::vector<Timing> timings = time_in_turns(works, pace, control_work(), progress_);
  for (size_t i = 0; i < timings.size(); ++i) {
    timings[i].model = models_[i].name();
    timings[i].protocol["threads"] = at::get_num_threads();
  }
  return timings;
}

const Timing& TimingSession::timing(size_t index, const std::string& key, const Pace& pace,
                                    const Workload& workload) {
  const std::string name = fmt::format("{} {} {}", key, pace.warm_ups, pace.runs);
  if (!timings_.contains(name)) {
    std::vector<Timing> all = time_all(pace, workload);
    const auto [reference, is_among_them] = reference_.try_emplace(name, all[0]);
    for (size_t i = is_among_them ? 1 : 0; i < all.size(); ++i)
      all[i].protocol.update(compare_speed(reference->second, all[i], is_among_them));
    timings_[name] = std::move(all);
  }
  return timings_[name][index];
}

const MetricResult& TimingSession::once(size_t index, const std::string& key,
                                        const std::function<MetricResult()>& measure) {
  const std::pair name(index, key);
  if (!results_.contains(name)) results_[name] = measure();
  return results_[name];
}

void wait_for(const at::Tensor& tensor) {
  if (!tensor.is_cpu()) tensor.flatten().slice(0, 0, 1).cpu();
}

TimedWork forward_work(const Model& model, const InferenceScope& scope, const DataModule& data) {
  const std::vector<at::Tensor> inputs = scope.placed(data.batch(0).inputs);
  const auto run = [&, copies = DataModule({{inputs}})] {
    const std::vector<at::Tensor> arguments = copies.batch(0).inputs;
    const Stopwatch watch;
    const c10::IValue output = scope.run(arguments);
    if (!arguments[0].is_cpu()) wait_for(select_output(model, output));
    return watch.milliseconds();
  };
  return {run, samples_in({inputs}), {{"input_shape", inputs[0].sizes().vec()}}};
}

MetricResult SessionMetric::compute(const Model& model, const DataModule& data) {
  TimingSession session({model}, data);
  if (is_timed_) session.time_first_calls();
  return read(session, 0);
}

bool is_timed(const Metric& metric) {
  const auto* measured = dynamic_cast<const SessionMetric*>(&metric);
  return measured != nullptr && measured->is_timed_;
}

}  // namespace torchsmash
