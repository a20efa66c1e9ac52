#include "torchsmash/pipeline/compress_weights.h"

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/base/text.h"
#include "torchsmash/calibration/calibrator.h"
#include "torchsmash/config/recipe.h"
#include "torchsmash/model/fingerprint.h"
#include "torchsmash/pipeline/pipeline.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

/// Whether a tensor that packing will not reach has the same storage.
bool shares_storage(const Layer& layer) {
  if (!layer.tensor().has_storage()) return false;
  const c10::Storage& storage = layer.tensor().storage();
  const auto is_on_it = [&](const at::Tensor& holder) {
    return holder.has_storage() && holder.storage().is_alias_of(storage);
  };
  return std::cmp_greater(tensors_on(storage), std::ranges::count_if(layer.holders, is_on_it));
}

WeightRows rows_of(const Layer& layer) {
  const at::Tensor& tensor = layer.tensor();
  const Source* source = source_of(tensor);
  WeightRows rows{.name = layer.name(),
                  .shape = tensor.sizes().vec(),
                  .axes = layer.axes(),
                  .rows_at_once = tensor.size(layer.axes()[0]),
                  .is_pruned = source != nullptr && (source->mask.defined() || is_packed(tensor))};
  // Calibration may temporarily convert the tensor to float32.
  rows.read = [tensor, axes = rows.axes, type = tensor.scalar_type()](int64_t begin, int64_t end) {
    const Source* now = source_of(tensor);
    const at::Tensor values = now != nullptr && now->narrow.defined() ? now->narrow : dense(tensor);
    return to_matrix(values.detach().to(type), axes).slice(0, begin, end).cpu();
  };
  return rows;
}

/// Also checks that all processes were given the same model, config and data.
Journal journal_for(const Model& model, const std::vector<Layer>& layers, const SmashConfig& config,
                    const DataModule& data, Purpose purpose) {
  const Collectives collectives(config.processes());
  Fingerprint given;
  if (!collectives.is_alone() || !config.resume_folder().empty()) {
    given.add_model(model).add_data(data, kMaxBatches).add_text(config.to_json().dump());
    given.add_text(purpose == Purpose::kResult ? "result" : "trial");
    for (const Layer& layer : layers) given.add_text(layer.safeguard.reason);
    if (config.plan()) given.add_text(config.plan()->to_json().dump());
    for (const std::filesystem::path& file : option_files(config)) given.add_text(read_file(file));
  }
  collectives.check_same(given.text(), "another model, config or data");
  return {config.resume_folder(), given.text(), collectives};
}

void compress_with_data(const Model& model, const SmashConfig& config, const DataModule& data,
                        Pipeline& pipeline, PendingModel& pending, Purpose purpose,
                        const ProgressCallback& progress) {
  const auto result_of = [&](size_t i) {
    return purpose == Purpose::kResult && pipeline.slots()[i].is_compressed ? pending.packed[i]
                                                                            : nullptr;
  };
  Calibration calibration{.collectives = Collectives(config.processes()), .progress = progress};
  for (const WeightSlot& slot : pipeline.slots()) {
    calibration.is_wanted.push_back(slot.needs() != Needs::kNothing);
    calibration.stand_ins.push_back(result_of(slot.index));
    calibration.is_loss_aware.push_back(slot.is_loss_aware());
    if (slot.needs() == Needs::kReference && purpose == Purpose::kResult)
      calibration.with_reference = true;
  }
  if (std::ranges::count(calibration.is_wanted, true) == 0) return;
  Journal journal = journal_for(model, pending.layers, config, data, purpose);
  Calibrator calibrator(model, pending.layers, data, std::move(calibration));
  while (const std::optional<Calibrator::Ready> ready = calibrator.next()) {
    pipeline.compress(ready->layer, ready->inputs, ready->first_reader, journal);
    calibrator.set_stand_in(ready->layer, result_of(ready->layer));
  }
  std::ranges::copy(calibrator.warnings(), std::back_inserter(pending.report.warnings));
  std::ranges::move(journal.warnings(), std::back_inserter(pending.report.warnings));
}

}  // namespace

std::vector<WeightRows> weights_of(const PendingModel& pending) {
  std::vector<WeightRows> weights(pending.layers.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    const Layer& layer = pending.layers[i];
    if (pending.is_open(i)) {
      weights[i] = rows_of(layer);
    } else if (is_packed(layer.tensor())) {
      weights[i].has_thresholds = source_of(layer.tensor())->packed->has_only_thresholds();
    }
  }
  return weights;
}

PendingModel compress_weights(const Model& model, PendingModel pending, const SmashConfig& config,
                              const DataModule& data, Purpose purpose,
                              const ProgressCallback& progress) {
  const at::NoGradGuard no_grad;
  const std::vector<Layer>& layers = pending.layers;
  const auto pack_whole = [&](const WeightSlot& slot, int64_t, const CompressedWeight& whole) {
    pending.packed[slot.index] =
        PackedWeight::on(std::make_shared<PackedWeight>(whole), slot.layer.tensor().device());
  };
  std::vector<WeightRows> weights = weights_of(pending);
  for (WeightRows& rows : weights) rows.is_only_sized = purpose == Purpose::kSizes;
  Pipeline pipeline(config, layers, std::move(weights), pending.report, pack_whole, progress);
  for (const WeightSlot& slot : pipeline.slots()) check_layer(slot.layer, !slot.jobs.empty());
  pipeline.compress_without_data();
  compress_with_data(model, config, data, pipeline, pending, purpose, progress);
  pipeline.finish();
  if (purpose == Purpose::kResult) pipeline.check_any_compressed();
  const bool is_rewritten = has_phase(config, Phase::kRewrite);
  for (size_t i = 0; i < layers.size(); ++i) {
    if (!pipeline.slots()[i].is_compressed) {
      pending.packed[i] = nullptr;
      continue;
    }
    describe_device(*pending.packed[i], layers[i].tensor().scalar_type(),
                    pending.report.weights[i]);
    if (!is_rewritten && !pending.values[i].defined() && shares_storage(layers[i])) {
      // After a rewrite, what shares it is the module that is about to be replaced.
      constexpr const char* kRemark = "a view or an autograd graph still holds its float values";
      if (config.strict()) fail("'{}': {}, which strict does not allow", layers[i].name(), kRemark);
      append(pending.report.weights[i].remark, kRemark);
    }
  }
  return pending;
}

}  // namespace torchsmash
