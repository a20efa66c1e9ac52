#include <ATen/core/functional.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/stopwatch.h"
#include "torchsmash/evaluation/metric_table.h"
#include "torchsmash/evaluation/running_mean.h"
#include "torchsmash/evaluation/timing_session.h"
#include "torchsmash/model/autoregressive.h"
#include "torchsmash/model/backend.h"

namespace torchsmash {
namespace {

using nlohmann::json;

Pace pace_of(const json& options) {
  const json& runs = options.at("runs");
  return {options.at("warm_ups").get<int64_t>(), runs.is_number() ? runs.get<int64_t>() : 0};
}

const Timing& forward_timing(TimingSession& session, size_t index, const json& options) {
  return session.timing(index, "forward", pace_of(options), forward_work);
}

MetricResult median_of(const Timing& timing) {
  constexpr double kMedianErrorRatio = 1.2533;  // sqrt(pi / 2), for normal noise.
  return {.value = quantile(timing.runs(), 0.5),
          .standard_error = kMedianErrorRatio * *mean_of(timing.medians()).standard_error,
          .protocol = timing.protocol};
}

MetricResult per_second(const Timing& timing) {
  MetricResult result = median_of(timing);
  const double rate = 1000 * static_cast<double>(timing.items) / result.value;
  *result.standard_error *= rate / result.value;
  result.value = rate;
  return result;
}

MetricResult latency(TimingSession& session, size_t index, const json& options) {
  const Timing& timing = forward_timing(session, index, options);
  MetricResult result = median_of(timing);
  result.protocol["p95"] = quantile(timing.runs(), 0.95);
  result.protocol["first_call_ms"] = session.first_call_milliseconds(index);
  if (const auto load = session.model(index).load_milliseconds())
    result.protocol["load_ms"] = *load;
  return result;
}

MetricResult total_time(TimingSession& session, size_t index, const json& options) {
  const Timing& timing = forward_timing(session, index, options);
  const std::vector<double> runs = timing.runs();
  const auto count = static_cast<double>(runs.size());
  const auto means = c10::fmap(timing.turns, [](const auto& turn) { return mean_of(turn).value; });
  return {.value = count * mean_of(runs).value,
          .standard_error = count * *mean_of(means).standard_error,
          .protocol = timing.protocol};
}

MetricResult throughput(TimingSession& session, size_t index, const json& options) {
  return per_second(forward_timing(session, index, options));
}

at::Tensor token_ids(const DataModule& data) {
  at::Tensor ids = data.batch(0).inputs[0];
  if (ids.is_floating_point() || ids.dim() != 2 || ids.size(1) < 2)
    fail("it needs token ids [samples, 2 or more tokens], not {} of shape {}",
         c10::toString(ids.scalar_type()), ids.sizes().vec());
  return ids;
}

/// A model that is not autoregressive is timed with a plain forward call.
TimedWork prefill_work(const Model& model, const InferenceScope& scope, const DataModule& data) {
  const at::Tensor ids = token_ids(data);
  TimedWork work = forward_work(model, scope, data);
  work.items = ids.numel();
  Autoregressive* generator = model.backend().autoregressive();
  work.protocol["logits"] = generator == nullptr ? "all positions" : "last position";
  if (generator == nullptr) return work;
  work.run = [=] {
    const Stopwatch watch;
    wait_for(generator->start_sequence()(ids));
    return watch.milliseconds();
  };
  return work;
}

/// Decoding is teacher-forced with the data's tokens, so that all models do the same work.
TimedWork decode_work(const Model& model, const InferenceScope& /*scope*/, const DataModule& data) {
  constexpr int64_t kTokens = 32;
  Autoregressive* generator = model.backend().autoregressive();
  if (generator == nullptr)
    fail("{} cannot generate token by token, as it is not a torchsmash::Autoregressive",
         model.name());
  const at::Tensor ids = token_ids(data).slice(0, 0, 1);
  const int64_t count = std::min(kTokens, ids.size(1) / 2);
  const auto run = [=] {
    const Autoregressive::Step step = generator->start_sequence();
    wait_for(step(ids.slice(1, 0, count)));
    const Stopwatch watch;
    for (int64_t i = count; i < 2 * count; ++i) wait_for(step(ids.narrow(1, i, 1)));
    return watch.milliseconds();
  };
  return {run, count, {{"prompt_tokens", count}, {"decoded_tokens", count}}};
}

MetricResult prefill_speed(TimingSession& session, size_t index, const json& options) {
  return per_second(session.timing(index, "prefill", pace_of(options), prefill_work));
}

MetricResult decode_speed(TimingSession& session, size_t index, const json& options) {
  return per_second(session.timing(index, "decode", pace_of(options), decode_work));
}

MetricEntry timed(MetricInfo info, std::string summary, SessionMetric::Read read,
                  int64_t runs = 0) {
  constexpr int64_t kMax = 10'000'000;
  // TorchScript compiles in its first calls.
  std::vector<Option> options = {
      {"warm_ups", 2, "calls that are not timed, after the first", {}, 0, kMax},
      {"runs", runs, "timed calls", {}, 3, kMax}};
  if (runs == 0) options[1].help += "; by default as many as a few seconds allow";
  return {std::move(info), std::move(summary), std::move(options),
          maker<SessionMetric>(read, true)};
}

}  // namespace

MetricEntries speed_metrics() {
  return {
      timed({"latency", "ms"}, "median time of a call on the first batch", latency),
      timed({"total_time", "ms"}, "total time of a fixed number of calls", total_time, 100),
      timed({"throughput", "samples/s", true}, "batch size divided by the latency", throughput),
      timed({"prefill_speed", "tokens/s", true}, "prompt processing speed", prefill_speed),
      timed({"decode_speed", "tokens/s", true}, "token-by-token generation speed", decode_speed)};
}

}  // namespace torchsmash
