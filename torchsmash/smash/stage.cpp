#include "torchsmash/smash/stage.h"

#include <algorithm>

#include "torchsmash/calibration/calibrate.h"
#include "torchsmash/fail.h"
#include "torchsmash/io/files.h"
#include "torchsmash/io/text.h"
#include "torchsmash/model/fingerprint.h"
#include "torchsmash/smash/compressor.h"
#include "torchsmash/smash/recipe.h"
#include "torchsmash/weights/matrix.h"
#include "torchsmash/weights/virtual_weight.h"

namespace torchsmash {
namespace {

/// Whether a tensor that packing will not reach has the same storage.
bool shares_storage(const Layer& layer) {
  if (!layer.tensor().has_storage()) return false;
  const c10::Storage& storage = layer.tensor().storage();
  const auto is_on_it = [&](const at::Tensor& holder) {
    return holder.has_storage() && holder.storage().is_alias_of(storage);
  };
  return std::cmp_greater(storage.use_count(), std::ranges::count_if(layer.holders, is_on_it));
}

WeightRows rows_of(const Layer& layer) {
  const at::Tensor& tensor = layer.tensor();
  const Source* source = source_of(tensor);
  WeightRows rows{.name = layer.name(),
                  .shape = tensor.sizes().vec(),
                  .axes = layer.axes(),
                  .rows_at_once = tensor.size(layer.axes()[0]),
                  .is_pruned = source != nullptr && (source->mask.defined() || is_packed(tensor))};
  // Calibration may widen the tensor for a while.
  rows.read = [tensor, axes = rows.axes, type = tensor.scalar_type()](int64_t begin, int64_t end) {
    const Source* now = source_of(tensor);
    const at::Tensor values = now != nullptr && now->narrow.defined() ? now->narrow : dense(tensor);
    return to_matrix(values.detach().to(type), axes).slice(0, begin, end).cpu();
  };
  return rows;
}

/// Also checks that all processes were given the same.
Journal journal_for(const Model& model, const std::vector<Layer>& layers, const SmashConfig& config,
                    const DataModule& data, Purpose purpose) {
  const Peers peers(config.processes());
  Fingerprint given;
  if (!peers.is_alone() || !config.resume_folder().empty()) {
    given.add_model(model).add_data(data, kMostBatches).add_text(config.to_json().dump());
    given.add_text(purpose == Purpose::kResult ? "result" : "trial");
    for (const Layer& layer : layers) given.add_text(layer.safeguard.reason);
    if (config.plan()) given.add_text(config.plan()->to_json().dump());
    for (const std::filesystem::path& file : option_files(config)) given.add_text(read_file(file));
  }
  peers.check_same(given.text(), "another model, config or data");
  return {config.resume_folder(), given.text(), peers};
}

void compress_with_data(const Model& model, const SmashConfig& config, const DataModule& data,
                        Compressor& compressor, Staged& staged, Purpose purpose) {
  const auto result_of = [&](size_t i) {
    return purpose == Purpose::kResult && compressor.is_compressed(i) ? staged.packed[i] : nullptr;
  };
  Calibration calibration{.peers = Peers(config.processes())};
  for (size_t i = 0; i < staged.layers.size(); ++i) {
    calibration.is_wanted.push_back(compressor.needs(i) != Needs::kNothing);
    calibration.stand_ins.push_back(result_of(i));
    calibration.with_reference =
        calibration.with_reference || compressor.needs(i) == Needs::kReference;
  }
  if (std::ranges::count(calibration.is_wanted, true) == 0) return;
  Journal journal = journal_for(model, staged.layers, config, data, purpose);
  calibration.compress = [&](size_t i, const LayerInputs& inputs) {
    compressor.compress(i, inputs, journal);
    return result_of(i);
  };
  std::ranges::move(calibrate(model, staged.layers, data, std::move(calibration)),
                    std::back_inserter(staged.report.warnings));
  std::ranges::move(journal.warnings(), std::back_inserter(staged.report.warnings));
}

}  // namespace

std::vector<WeightRows> weights_of(const Staged& staged) {
  std::vector<WeightRows> weights(staged.layers.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    const Layer& layer = staged.layers[i];
    if (staged.is_open(i)) {
      weights[i] = rows_of(layer);
    } else if (is_packed(layer.tensor())) {
      weights[i].has_thresholds = source_of(layer.tensor())->packed->has_only_thresholds();
    }
  }
  return weights;
}

Staged stage(const Model& model, Staged staged, const SmashConfig& config, const DataModule& data,
             Purpose purpose, const ProgressCallback& progress) {
  const at::NoGradGuard no_grad;
  const std::vector<Layer>& layers = staged.layers;
  const std::vector<WeightRows> weights = weights_of(staged);
  const auto pack_whole = [&](size_t i, int64_t, const CompressedWeight& whole) {
    staged.packed[i] =
        PackedWeight::on(std::make_shared<PackedWeight>(whole), layers[i].tensor().device());
  };
  Compressor compressor(config, layers, weights, staged.report, pack_whole, progress);
  for (size_t i = 0; i < layers.size(); ++i) check_layer(layers[i], compressor.takes(i));
  compressor.compress_without_data();
  compress_with_data(model, config, data, compressor, staged, purpose);
  compressor.finish();
  if (purpose == Purpose::kResult) compressor.check_any_compressed();
  for (size_t i = 0; i < layers.size(); ++i) {
    if (!compressor.is_compressed(i)) {
      staged.packed[i] = nullptr;
      continue;
    }
    describe_device(*staged.packed[i], layers[i].tensor().scalar_type(), staged.report.weights[i]);
    if (rewriting_step(config) == nullptr && !staged.values[i].defined() &&
        shares_storage(layers[i])) {
      // After a rewrite, what shares it is the module that is about to be replaced.
      constexpr const char* kRemark = "a view or an autograd graph still holds its float values";
      if (config.strict()) fail("'{}': {}, which strict does not allow", layers[i].name(), kRemark);
      append(staged.report.weights[i].remark, kRemark);
    }
  }
  return staged;
}

}  // namespace torchsmash
