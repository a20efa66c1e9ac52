#include "torchsmash/smash/smash.h"

#include <algorithm>

#include "torchsmash/calibration/calibrate.h"
#include "torchsmash/fail.h"
#include "torchsmash/io/text.h"
#include "torchsmash/model/draft.h"
#include "torchsmash/runtime/counted_call.h"
#include "torchsmash/runtime/serialization.h"
#include "torchsmash/smash/algorithm_table.h"
#include "torchsmash/smash/compressor.h"
#include "torchsmash/smash/plan.h"
#include "torchsmash/smash/recipe.h"
#include "torchsmash/smash/staged.h"
#include "torchsmash/weights/matrix.h"
#include "torchsmash/weights/tensor_internals.h"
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
    return to_matrix(dense(tensor).detach().to(type), axes).slice(0, begin, end);
  };
  return rows;
}

Draft draft_of(const Model& model, const SmashConfig& config) {
  const SmashConfig::Step* step = rewriting_step(config);
  if (step == nullptr) return Draft(model);
  const Algorithm& algorithm = find_algorithm(step->algorithm);
  if (!model.is_script())
    fail("{} rewrites TorchScript's graphs, and a module tree has none", algorithm.name);
  const at::NoGradGuard no_grad;
  return Draft(model, [&](const jit::Module& copy) {
    return algorithm.rewrite(copy, complete_options(algorithm, step->options));
  });
}

void compress_with_data(const Model& model, const DataModule& data, Compressor& compressor,
                        Staged& staged) {
  const auto result_of = [&](size_t i) {
    return compressor.is_compressed(i) ? staged.packed[i] : nullptr;
  };
  Calibration calibration{.compress = [&](size_t i, const LayerInputs& inputs) {
    compressor.compress(i, &inputs);
    return result_of(i);
  }};
  for (size_t i = 0; i < staged.layers.size(); ++i) {
    calibration.is_wanted.push_back(compressor.needs(i) != Needs::kNothing);
    calibration.stand_ins.push_back(result_of(i));
    calibration.with_reference =
        calibration.with_reference || compressor.needs(i) == Needs::kReference;
  }
  if (std::ranges::count(calibration.is_wanted, true) == 0) return;
  std::ranges::move(calibrate(model, staged.layers, data, std::move(calibration)),
                    std::back_inserter(staged.report.warnings));
}

Staged stage(const Model& original, const Draft& draft, const SmashConfig& config,
             const ProgressCallback& progress) {
  const DataModule data = config.data().for_calibration();
  if (const SmashConfig::Step* step = calibrated_step(config); step != nullptr && data.empty())
    fail("{} needs calibration data; give it with add_data, or with --data", step->algorithm);
  const at::NoGradGuard no_grad;
  Staged staged(draft.model(), find_layers(draft.model(), data));
  staged.report.warnings = original.warnings();
  const std::vector<Layer>& layers = staged.layers;
  std::vector<WeightRows> weights(layers.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    if (staged.is_open(i)) {
      weights[i] = rows_of(layers[i]);
    } else if (is_packed(layers[i].tensor())) {
      weights[i].has_thresholds = source_of(layers[i].tensor())->packed->has_only_thresholds();
    }
  }
  const auto pack_whole = [&](size_t i, int64_t, const CompressedWeight& whole) {
    staged.packed[i] = std::make_shared<const PackedWeight>(whole);
  };
  Compressor compressor(config, layers, weights, staged.report, pack_whole, progress);
  for (size_t i = 0; i < layers.size(); ++i) check_layer(layers[i], compressor.takes(i));
  compressor.compress_without_data();
  compress_with_data(draft.model(), data, compressor, staged);
  compressor.finish();
  for (size_t i = 0; i < layers.size(); ++i) {
    if (!compressor.is_compressed(i)) {
      staged.packed[i] = nullptr;
    } else if (rewriting_step(config) == nullptr && shares_storage(layers[i])) {
      // After a rewrite, what shares it is the module that is about to be replaced.
      append(staged.report.weights[i].remark,
             "a view or an autograd graph still holds its float values");
    }
  }
  return staged;
}

}  // namespace

SmashReport preview(const Model& model, const SmashConfig& config,
                    const ProgressCallback& progress) {
  return stage(model, draft_of(model, config), with_default_algorithm(config), progress).report;
}

SmashedModel smash(const Model& model, const SmashConfig& config,
                   const ProgressCallback& progress) {
  SmashConfig effective = with_default_algorithm(config);
  const CountedCall counted("smash", {{kConfigAttachment, effective.to_json().dump()}});
  const Draft draft = draft_of(model, effective);
  Staged staged = stage(model, draft, effective, progress);
  SmashedModel smashed(model, std::move(effective), std::move(staged.report));
  staged.commit();
  draft.commit();
  return smashed;
}

SmashedModel::SmashedModel(const Model& model, SmashConfig config, SmashReport report)
    : Model(model), config_(std::move(config)), report_(std::move(report)) {
  for (auto& [name, text] : attachments_of(config_, report_)) attach(name, std::move(text));
}

SmashReport SmashedModel::report() const {
  SmashReport report = report_;
  for (const ModuleTensor& entry : tensors_of(*this)) {
    const auto weight = std::ranges::find(report.weights, entry.name(), &WeightReport::name);
    if (weight == report.weights.end() || !is_packed(entry.tensor())) continue;
    const PackedWeight::Calls& calls = source_of(entry.tensor())->packed->calls();
    weight->fused_calls = calls.fused;
    weight->dense_fallbacks = calls.dense;
  }
  return report;
}

void SmashedModel::save(const std::filesystem::path& path, Flavor flavor) const {
  if (is_script()) return save_torchscript(script(), path, flavor, extra_files());
  if (flavor != Flavor::kPortable) fail("only TorchScript has a runtime flavor");
  torchsmash::save(module(), path, attachments());
}

}  // namespace torchsmash
