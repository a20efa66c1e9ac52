// The word error rate of a speech model.
#include "torchsmash/evaluation/metrics/speech.h"

#include <ATen/ATen.h>

#include "torchsmash/base/edit_distance.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/evaluation/metric_table.h"
#include "torchsmash/model/backend.h"

namespace torchsmash {
namespace {

class WordErrorRate final : public BaseMetric {
 public:
  WordErrorRate(const MetricInfo& info, const nlohmann::json& options)
      : BaseMetric(info), against_(options.at("against")) {}

  MetricResult compute(const Model& model, const DataModule& data) override {
    Transcriber* const transcriber = model.backend().transcriber();
    if (transcriber == nullptr)
      fail("{} cannot transcribe, as it is not a torchsmash::Transcriber", model.name());
    const bool uses_labels = takes_labels_of(data);
    const at::Tensor errors = at::empty({data.size()}, at::kDouble);
    const at::Tensor words = at::empty({data.size()}, at::kDouble);
    for (int64_t i = 0; i < data.size(); ++i) {
      const Batch batch = data.batch(i);
      if (batch.inputs.size() != 2 || batch.inputs[0].size(0) != 1)
        fail("each batch must hold one recording's features and token ids");
      const std::vector<std::string> truth = transcriber->words_of(
          uses_labels ? text_in(batch.labels) : transcriber->text_of(batch.inputs[1]));
      const std::string heard = transcriber->transcribe(batch.inputs[0]);
      errors[i] = static_cast<double>(edit_distance(truth, transcriber->words_of(heard)));
      words[i] = std::ssize(truth);
    }
    const auto total = words.sum().item<double>();
    if (total == 0) fail("the transcripts to compare with have no words");
    MetricResult result{.value = errors.sum().item<double>() / total,
                        .protocol = {{"against", uses_labels ? "labels" : "original"},
                                     {"words", static_cast<int64_t>(total)},
                                     {"recordings", data.size()}}};
    // Recordings are independent, and their words are not.
    if (data.size() > 1)
      result.standard_error = (errors - result.value * words).std().item<double>() *
                              std::sqrt(static_cast<double>(data.size())) / total;
    return result;
  }

  bool takes_labels_of(const DataModule& data) const {
    return against_ == "auto" ? data.batch(0).labels.defined() : against_ == "labels";
  }

 private:
  static std::string text_in(const at::Tensor& labels) {
    if (!labels.defined() || labels.scalar_type() != at::kByte)
      fail("the data has no transcripts; list them in labels.csv, for recordings of at most 30 s");
    const at::Tensor bytes = labels.cpu().contiguous();
    return valid_utf8({bytes.data_ptr<uint8_t>(), bytes.data_ptr<uint8_t>() + bytes.numel()});
  }

  std::string against_;
};

}  // namespace

bool compares_with_first_transcripts(const Metric& metric, const DataModule& data) {
  const auto* const rate = dynamic_cast<const WordErrorRate*>(&metric);
  return rate != nullptr && !rate->takes_labels_of(data);
}

MetricEntries speech_metrics() {
  return {{{"wer", "fraction"},
           "word error rate of a speech model's greedy transcripts",
           {{"against",
             "auto",
             "the labels, or the first model's transcripts",
             {"auto", "labels", "original"}}},
           maker<WordErrorRate>()}};
}

}  // namespace torchsmash
