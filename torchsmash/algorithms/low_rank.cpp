// The factors with the least error in the layer's outputs, as in SVD-LLM (Wang et al. 2024) and,
// for a correction, EoRA (Liu et al. 2024).
#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/error_feedback.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash {
namespace {

void imply_low_rank(nlohmann::json& options) {
  if (options.value("rank", int64_t{0}) > 0 && options.value("share", 0.0) > 0)
    fail("give rank or share, not both");
}

/// Returns the top `rank` principal directions of the matrix's outputs. `hessian` is undefined for
/// white inputs. Nothing is inverted, so scarce data needs no damping.
at::Tensor main_outputs(const at::Tensor& matrix, const at::Tensor& hessian, int64_t rank) {
  if (matrix.size(0) > matrix.size(1)) {
    const auto [basis, square] = at::linalg_qr(matrix);
    return basis.mm(main_outputs(square, hessian, rank));
  }
  const at::Tensor moments = (hessian.defined() ? matrix.mm(hessian) : matrix).mm(matrix.t());
  return std::get<1>(at::linalg_eigh(moments)).slice(1, -rank).flip(1);
}

/// Returns the Hessian of the transformed inputs, with a floor for the directions that the data
/// lacks.
at::Tensor hessian_of(WeightWork& work) {
  const LayerInputs* inputs = work.varied_inputs("its factors ignore the data");
  if (inputs == nullptr) return {};
  const at::Tensor hessian =
      (work.transform.is_identity() ? *inputs : inputs->through(work.transform))
          .hessian()
          .to(at::kDouble)
          .mean(0);
  hessian.diagonal().add_(1e-3 * hessian.diagonal().median() + 1e-9 * hessian.diagonal().mean());
  return hessian;
}

/// Returns the residual that the factors should add to the stored values.
at::Tensor residual_of(WeightWork& work) {
  at::Tensor target = work.transform.unfold(work.original.to(at::kFloat));
  if (work.corrects_drift && work.weight) {
    // Otherwise the factors would undo the drift correction of error feedback.
    WeightWork quiet = work;
    if (const auto inverse = invert_hessian(quiet, 0.01, /*by_activation=*/false, ""))
      target = starting_point(work, *inverse).flatten(0, 1);
  }
  return (work.weight ? target - work.stored() : target).to(at::kDouble);
}

void apply_low_rank(WeightWork& work, const LowRank& options) {
  constexpr int64_t kCorrectionRank = 16;
  const int64_t rows = work.original.size(0);
  const int64_t columns = work.original.size(1);
  const double even = static_cast<double>(rows * columns) / static_cast<double>(rows + columns);
  const auto share = *options.share;
  auto rank = *options.rank;
  if (rank == 0 && share == 0 && work.weight) rank = kCorrectionRank;
  if (rank == 0)
    rank = std::max<int64_t>(1, static_cast<int64_t>((share == 0 ? 0.5 : share) * even));
  if (static_cast<double>(rank) >= even)
    return append(work.remark,
                  fmt::format("factors of rank {} would be as much work as the weight", rank));

  const at::Tensor residual = residual_of(work);
  const at::Tensor up = main_outputs(residual, hessian_of(work), rank);
  const at::Tensor down = up.t().mm(residual);
  // Equal norms suit f16's range best.
  const at::Tensor balance = down.norm(2, 1).sqrt().clamp_min(1e-20);
  CompressedWeight weight =
      work.weight.value_or(CompressedWeight{.shape = {rows, columns}, .axes = {0, 1}, .bits = 0});
  weight.low_rank_up = (up * balance).to(at::kHalf).contiguous();
  weight.low_rank_down = (down / balance.unsqueeze(1)).to(at::kHalf).contiguous();
  if (!weight.low_rank_up.isfinite().all().item<bool>() ||
      !weight.low_rank_down.isfinite().all().item<bool>())
    return append(work.remark, "its factors are too large for f16");
  work.weight = std::move(weight);
}

}  // namespace

void LowRank::declare(OptionList& list) {
  list.add("rank", rank, 0, "0 takes 16 for a correction, and else goes by share");
  list.add("share", share, 0.0, "the factors' elements over the weight's; 0 takes a half", {0, 1});
}

Algorithm low_rank_algorithm() {
  return {.name = LowRank::kName,
          .summary =
              "Replaces a weight by low-rank factors, or adds them to a pruned or quantized one.",
          .stage = Stage::kFactor,
          .options = options_of<LowRank>(),
          .imply = imply_low_rank,
          .needs = needs_inputs,
          .takes_inner_layers_only = true,
          .apply = apply_low_rank};
}

}  // namespace torchsmash
