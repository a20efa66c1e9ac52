#include "torchsmash/evaluation/output_pass.h"

#include <ATen/ATen.h>

#include <cmath>

#include "torchsmash/base/text.h"
#include "torchsmash/data/samples.h"
#include "torchsmash/evaluation/metrics/comparison.h"
#include "torchsmash/model/fingerprint.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/logits.h"
#include "torchsmash/model/padding.h"

namespace torchsmash {
namespace {

/// The arguments of one `StatefulMetric::update`. A pairwise metric gets the output alone.
struct MetricArguments {
  at::Tensor first;
  at::Tensor second = {};
};

/// Minus infinity is allowed, because it may mask out a class.
void check_values(const at::Tensor& values, std::string_view what, int64_t first_sample) {
  if (values.numel() == 0) fail("{} has no elements", what);
  if (!values.is_floating_point() || values.max().item<double>() < INFINITY) return;
  const at::Tensor broken = values.lt(INFINITY)
                                .logical_not()
                                .reshape({values.dim() == 0 ? 1 : values.size(0), -1})
                                .any(1);
  fail("{} has NaN or infinity at sample {}", what,
       first_sample + broken.nonzero()[0].item<int64_t>());
}

std::vector<MetricArguments> samples_without_padding(const MetricArguments& whole,
                                                     const at::Tensor& is_real) {
  const bool has_second = whole.second.defined();
  if (has_second && (whole.first.dim() < 2 || whole.second.dim() < 2 ||
                     whole.first.sizes().slice(0, 2) != whole.second.sizes().slice(0, 2)))
    return {whole};
  std::vector<MetricArguments> samples;
  for (int64_t i = 0; i < is_real.size(0); ++i) {
    if (!is_real[i].any().item<bool>()) continue;
    const auto real = [&](const at::Tensor& x) { return x[i].index({is_real[i]}).unsqueeze(0); };
    samples.push_back({real(whole.first), has_second ? real(whole.second) : at::Tensor()});
  }
  return samples;
}

/// Holds one batch together with the model's output for it.
class EvaluatedBatch {
 public:
  /// Throws if the output is empty or has NaN or +infinity. `first_sample` is the index of the
  /// batch's first sample, for error messages.
  EvaluatedBatch(const Model& model, const DataModule& data, Batch batch, Output output,
                 int64_t first_sample)
      : model_(model),
        data_(data),
        batch_(std::move(batch)),
        output_(std::move(output)),
        first_sample_(first_sample),
        padding_(model, batch_) {
    check_values(output_.values, "the output of " + model.name(), first_sample);
  }

  const at::Tensor& output() const { return output_.values; }

  /// Returns the arguments of each `update` call. A custom metric gets the batch as it is. A
  /// built-in one gets each sample of a padded batch separately, without its padding, and gets
  /// class scores along the last axis.
  std::vector<MetricArguments> arguments_for(const StatefulMetric& metric) const {
    const auto* ours = dynamic_cast<const Comparison*>(&metric);
    const bool has_classes =
        ours != nullptr && ours->scores_classes() && output().is_floating_point();
    const std::string_view type = metric.is_pairwise() ? "y" : std::string_view(metric.call_type());
    // Faulty labels are reported before a missing class axis.
    if (type.find("gt") != std::string_view::npos) part("gt");
    const int64_t axis =
        has_classes && output().dim() > 1 ? required_class_axis(model_, batch_, output_) : -1;
    const auto arranged = [&](std::string_view name) {
      at::Tensor values = part(name);
      if (has_classes && name == "y" && axis >= 0 && axis < values.dim() - 1)
        return values.movedim(axis, -1);
      if (ours == nullptr || name != "gt") return values;
      if (!has_classes)
        return values.squeeze().sizes() == output().squeeze().sizes() ? values.reshape_as(output())
                                                                      : values;
      const int64_t named = data_.protocol().value(kNamedClassesKey, int64_t{0});
      if (named > 0 && output().dim() > 1 && named != output().size(axis)) {
        fail(
            "the data names {} classes, and the model has {}, so their numbers are unknown; label "
            "the samples with the model's class numbers",
            named, output().size(axis));
      }
      return class_labels(values, output(), axis);
    };
    const size_t middle = type.find('_');
    const MetricArguments whole{
        arranged(type.substr(0, middle)),
        middle == std::string_view::npos ? at::Tensor() : arranged(type.substr(middle + 1))};
    if (ours == nullptr) return {whole};
    const at::Tensor is_real = padding_.flags_for_output(arranged("y"), has_classes ? 1 : 0);
    return is_real.defined() ? samples_without_padding(whole, is_real) : std::vector{whole};
  }

 private:
  /// Returns the tensor that a call type names `x`, `y` or `gt`.
  at::Tensor part(std::string_view name) const {
    if (name == "y") return output();
    if (name == "gt" && !batch_.labels.defined()) fail("it needs labels, and the data has none");
    const at::Tensor& values = name == "x" ? batch_.inputs[0] : batch_.labels;
    check_values(values, name == "x" ? "the input" : "the label", first_sample_);
    return values.to(output().device());
  }

  const Model& model_;
  const DataModule& data_;
  Batch batch_;
  Output output_;
  int64_t first_sample_;
  Padding padding_;
};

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
