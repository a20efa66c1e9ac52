#include "torchsmash/evaluation/output_pass.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/data/samples.h"
#include "torchsmash/evaluation/metrics/comparison.h"
#include "torchsmash/evaluation/scene.h"
#include "torchsmash/model/fingerprint.h"
#include "torchsmash/model/inference.h"

namespace torchsmash {
namespace {

class Pass {
 public:
  Pass(const Model& model, const DataModule& data, Collectives::Share share,
       ReferenceOutputs& reference)
      : model_(model), data_(data), share_(share), reference_(reference), scope_(model) {
    if (share.first > 0) samples_ = share.first * samples_in(data.batch(0));
  }

  void feed(int64_t index, const std::vector<StatefulMetric*>& metrics) {
    const Scene scene = scene_of(data_.batch(index));
    if (!reference_.is_complete) reference_.batches.push_back({scene.output().sizes().vec()});
    std::optional<size_t> whole;
    size_t pairwise = 0;
    for (StatefulMetric* metric : metrics) {
      const auto show = [&] {
        if (metric->is_pairwise() && reference_.is_complete) check_shape(scene.output(), index);
        const std::vector<Shown> parts = scene.shown_to(*metric);
        for (const auto& [first, second] : parts) {
          if (!metric->is_pairwise()) {
            metric->update(first, second);
          } else if (reference_.is_complete) {
            compare(*metric, first, index, pairwise++);
          } else {
            const at::Tensor summary = metric->summarize(first, data_.size() * std::ssize(parts));
            record(summary, scene.output(), whole);
          }
        }
      };
      naming_errors(fmt::format("{} of {}, batch {}", metric->info().name, model_.name(), index),
                    show);
    }
    if (index == share_.first && !reference_.is_complete) reference_.cache.check_room(share_.count);
  }

  MetricResult result_of(StatefulMetric& metric, const Collectives& collectives) const {
    MetricResult result;
    naming_errors(fmt::format("{} of {}", metric.info().name, model_.name()),
                  [&] { result = metric.compute(); });
    // Our own metrics repeat their options there, and add only what all processes share.
    if (dynamic_cast<const Comparison*>(&metric) != nullptr)
      collectives.check_same(shown(result.protocol), "other options for " + metric.info().name);
    nlohmann::json protocol = data_.protocol();
    protocol["call_type"] = metric.call_type();
    if (metric.is_pairwise()) protocol["reference"] = reference_.model;
    if (metric.is_pairwise() && reference_.cache.disk_bytes() > 0)
      protocol["spilled_bytes"] = reference_.cache.disk_bytes();
    if (result.protocol.is_object()) protocol.update(result.protocol);
    result.protocol = std::move(protocol);
    return result;
  }

 private:
  Scene scene_of(Batch batch) {
    std::vector<at::Tensor> inputs = batch.inputs;
    inputs[0] = inputs[0].clone();  // The model may overwrite it.
    const int64_t first_sample = std::exchange(samples_, samples_ + samples_in(batch));
    Output output = selected_output(model_, scope_.run(inputs));
    // A model may have squeezed the axis of its one sample away.
    if (samples_ == first_sample + 1 && output.values.dim() == 1 && output.values.size(0) > 1)
      output.values = output.values.unsqueeze(0);
    return {model_, data_, std::move(batch), std::move(output), first_sample};
  }

  /// `whole` is the output's own place in the cache, which all metrics that need it share.
  void record(const at::Tensor& summary, const at::Tensor& output, std::optional<size_t>& whole) {
    const bool is_whole = summary.is_same(output);
    if (is_whole && !whole) whole = reference_.cache.add(output);
    reference_.batches.back().numbers.push_back(is_whole ? *whole : reference_.cache.add(summary));
  }

  void check_shape(const at::Tensor& output, int64_t index) const {
    const ReferenceOutputs::Kept& kept = reference_.batches.at(index - share_.first);
    if (output.sizes() != kept.shape) {
      fail("the output has shape {}, but that of {} had {}", output.sizes().vec(), reference_.model,
           kept.shape);
    }
  }

  void compare(StatefulMetric& metric, const at::Tensor& output, int64_t index,
               size_t place) const {
    const ReferenceOutputs::Kept& kept = reference_.batches.at(index - share_.first);
    if (place >= kept.numbers.size()) fail("it became pairwise after the reference was evaluated");
    const at::Tensor base = reference_.cache.get(kept.numbers[place]).to(output.device());
    metric.call_type() == "pairwise_y_gt" ? metric.update(base, output)
                                          : metric.update(output, base);
  }

  const Model& model_;
  const DataModule& data_;
  Collectives::Share share_;
  ReferenceOutputs& reference_;
  InferenceScope scope_;
  int64_t samples_ = 0;  ///< For messages. The batches of other processes count like the first.
};

/// Throws unless all processes are about to do the same, with metrics that can be pooled.
void check_same_work(const Model& model, const DataModule& data,
                     const std::vector<StatefulMetric*>& metrics, const Collectives& collectives) {
  std::string settings = model.selected_output();
  for (const StatefulMetric* metric : metrics) {
    metric->state();
    settings += fmt::format(" {} {}", metric->info().name, metric->call_type());
  }
  collectives.check_same(fingerprint_of(model, data, settings), "another model, data or metrics");
}

void pool(StatefulMetric& metric, const Collectives& collectives) {
  const std::vector<std::vector<at::Tensor>> states = collectives.gather(metric.state());
  metric.reset();
  for (const std::vector<at::Tensor>& state : states) metric.merge(state);
}

}  // namespace

void naming_errors(const std::string& place, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    throw Error(error.kind(), fmt::format("{}: {}", place, error.what()));
  } catch (const c10::Error& error) {
    fail("{}: {}", place, first_line(error));
  }
}

std::vector<std::optional<MetricResult>> score_outputs(const Model& model, const DataModule& data,
                                                       const std::vector<StatefulMetric*>& metrics,
                                                       ReferenceOutputs& reference,
                                                       const Collectives& collectives,
                                                       const ProgressCallback& progress) {
  std::vector<std::optional<MetricResult>> results(metrics.size());
  if (!metrics.empty()) {
    for (StatefulMetric* metric : metrics) metric->reset();
    if (!collectives.is_alone()) check_same_work(model, data, metrics, collectives);
    Pass pass(model, data, collectives.share_of(data.size()), reference);
    collectives.for_own_batches(
        data.size(), [&](int64_t i) { pass.feed(i, metrics); }, "Evaluating", progress);
    for (size_t i = 0; i < metrics.size(); ++i) {
      if (!reference.is_complete && metrics[i]->is_pairwise()) continue;
      if (!collectives.is_alone()) pool(*metrics[i], collectives);
      results[i] = pass.result_of(*metrics[i], collectives);
    }
  }
  reference.is_complete = true;
  return results;
}

}  // namespace torchsmash
