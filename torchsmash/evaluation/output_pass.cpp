#include "torchsmash/evaluation/output_pass.h"

#include <ATen/ATen.h>

#include "torchsmash/base/text.h"
#include "torchsmash/data/samples.h"
#include "torchsmash/evaluation/evaluated_batch.h"
#include "torchsmash/evaluation/metrics/comparison.h"
#include "torchsmash/model/fingerprint.h"
#include "torchsmash/model/inference.h"

namespace torchsmash {
namespace {

class ScoringPass {
 public:
  ScoringPass(const Model& model, const DataModule& data, Collectives::Share share,
              ReferenceOutputs& reference)
      : model_(model), data_(data), share_(share), reference_(reference), scope_(model) {
    if (share.first > 0) samples_ = share.first * samples_in(data.batch(0));
  }

  void feed(int64_t index, const std::vector<StatefulMetric*>& metrics) {
    const EvaluatedBatch batch = run_model(data_.batch(index));
    if (!reference_.is_complete) reference_.batches.push_back({batch.output().sizes().vec()});
    std::optional<size_t> whole;
    size_t pairwise = 0;
    for (StatefulMetric* metric : metrics) {
      const auto update = [&] {
        if (metric->is_pairwise() && reference_.is_complete) check_shape(batch.output(), index);
        const std::vector<MetricArguments> parts = batch.arguments_for(*metric);
        for (const auto& [first, second] : parts) {
          if (!metric->is_pairwise()) {
            metric->update(first, second);
          } else if (reference_.is_complete) {
            compare(*metric, first, index, pairwise++);
          } else {
            const at::Tensor summary = metric->summarize(first, data_.size() * std::ssize(parts));
            record(summary, batch.output(), whole);
          }
        }
      };
      naming_errors(fmt::format("{} of {}, batch {}", metric->info().name, model_.name(), index),
                    update);
    }
    if (index == share_.first && !reference_.is_complete) reference_.cache.check_room(share_.count);
  }

  MetricResult result_of(StatefulMetric& metric, const Collectives& collectives) const {
    MetricResult result = naming_errors(fmt::format("{} of {}", metric.info().name, model_.name()),
                                        [&] { return metric.compute(); });
    // Built-in metrics list their options in the protocol, and add only values that all processes
    // share.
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
  EvaluatedBatch run_model(Batch batch) {
    std::vector<at::Tensor> inputs = batch.inputs;
    inputs[0] = inputs[0].clone();  // The model may overwrite it.
    const int64_t first_sample = std::exchange(samples_, samples_ + samples_in(batch));
    Output output = selected_output(model_, scope_.run(inputs));
    // A model may have squeezed away a batch axis of size 1.
    if (samples_ == first_sample + 1 && output.values.dim() == 1 && output.values.size(0) > 1)
      output.values = output.values.unsqueeze(0);
    return {model_, data_, std::move(batch), std::move(output), first_sample};
  }

  /// `whole` is the cache index of the full output, which all metrics that need it share.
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
  /// Numbers the samples in messages. The batches of other processes are assumed to be as large as
  /// the first.
  int64_t samples_ = 0;
};

/// Throws unless all processes have the same model, data and metrics, and those can be merged.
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

std::vector<std::optional<MetricResult>> score_outputs(const Model& model, const DataModule& data,
                                                       const std::vector<StatefulMetric*>& metrics,
                                                       ReferenceOutputs& reference,
                                                       const Collectives& collectives,
                                                       const ProgressCallback& progress) {
  std::vector<std::optional<MetricResult>> results(metrics.size());
  if (!metrics.empty()) {
    for (StatefulMetric* metric : metrics) metric->reset();
    if (!collectives.is_alone()) check_same_work(model, data, metrics, collectives);
    ScoringPass pass(model, data, collectives.share_of(data.size()), reference);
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
