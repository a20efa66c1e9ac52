#include "torchsmash/passes/structured/repair.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/calibration/calibrator.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

/// Returns the kept columns of the least-squares fit, regularized towards their current values. The
/// result is undefined if there is no such fit.
at::Tensor fitted(const at::Tensor& matrix, const at::Tensor& columns, const LayerInputs& inputs) {
  if (inputs.empty()) return {};
  const at::Tensor own = matrix.index_select(1, columns);
  const at::Tensor hessian = inputs.hessian()[0].index_select(1, columns);
  const at::Tensor square = hessian.index_select(0, columns);
  const at::Tensor missing =
      matrix.mm(hessian + inputs.drift()[0].index_select(1, columns)) - own.mm(square);
  // The fewer inputs there are for each unknown, the more of the fit is noise.
  const double damping = std::max(
      0.01, 0.25 * static_cast<double>(columns.numel()) / static_cast<double>(inputs.patches()));
  const at::Tensor damped = square.to(at::kDouble);
  damped.diagonal().add_(damping * damped.diagonal().median() + 1e-6 * damped.diagonal().mean());
  const auto [lower, failed] = at::linalg_cholesky_ex(damped);
  if (failed.item<int>() != 0) return {};
  at::Tensor result =
      own + at::cholesky_solve(missing.t().to(at::kDouble), lower).t().to(at::kFloat);
  return result.isfinite().all().item<bool>() ? result : at::Tensor();
}

}  // namespace

std::vector<at::Tensor> repair_layers(const Model& model, const std::vector<Layer>& layers,
                                      const std::vector<at::Tensor>& kept, const DataModule& data,
                                      std::vector<std::string>& warnings,
                                      const ProgressCallback& progress) {
  std::vector<at::Tensor> repaired(layers.size());
  Calibration calibration{.with_reference = true};
  calibration.stand_ins.resize(layers.size());
  for (const at::Tensor& flags : kept) calibration.is_wanted.push_back(flags.defined());
  Progress done{.stage = "Repairing", .total = std::ranges::count(calibration.is_wanted, true)};
  Calibrator calibrator(model, layers, data, std::move(calibration));
  while (const std::optional<Calibrator::Ready> ready = calibrator.next()) {
    const auto& [i, inputs, first_reader] = *ready;
    const at::Tensor& tensor = layers[i].tensor();
    const at::Tensor matrix = to_matrix(tensor.detach().to(at::kCPU, at::kFloat), layers[i].axes());
    const at::Tensor columns =
        kept[i].repeat({matrix.size(1) / kept[i].numel()}).nonzero().flatten();
    at::Tensor fit = fitted(matrix, columns, inputs);
    if (!fit.defined()) {
      warnings.push_back(fmt::format("the data gave '{}' no usable input, so it was not repaired",
                                     layers[i].name()));
      fit = matrix.index_select(1, columns);
    }
    CompressedWeight weight = float_weight(at::zeros_like(matrix).index_copy_(1, columns, fit));
    weight.shape = tensor.sizes().vec();
    weight.axes = layers[i].axes();
    repaired[i] = from_matrix(weight.values, weight.shape, weight.axes);
    ++done.done;
    if (progress) progress(done);
    // The channels that go are still computed meanwhile, but each stand-in has zeros for them.
    calibrator.set_stand_in(
        i, PackedWeight::on(std::make_shared<PackedWeight>(weight), tensor.device()));
  }
  std::ranges::copy(calibrator.warnings(), std::back_inserter(warnings));
  return repaired;
}

}  // namespace torchsmash
