#include "torchsmash/algorithms/common/error_feedback.h"

#include <ATen/ATen.h>

#include "kernels/cpu/panels.h"
#include "torchsmash/algorithms/common/code_writer.h"
#include "torchsmash/algorithms/common/trellis_writer.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/sparsity/cutoff.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

/// The number of columns whose errors are propagated to the later ones in one GEMM.
constexpr int64_t kBlock = 128;

/// Lets the `later` values of a row absorb their shares of an error.
void pass_on(float error, float* __restrict values, const float* __restrict shares,
             kernels::Range later) {
  for (int64_t i = later.begin; i < later.end; ++i) values[i] -= error * shares[i];
}

class Sweep {
 public:
  Sweep(const WeightWork& work, const InverseHessian& inverse, const PruningRule& rule)
      : rule_(rule),
        order_(inverse.order),
        places_(order_.argsort()),
        values_(starting_point(work, inverse)),
        rows_(work.original.size(0)),
        columns_(work.original.size(1)),
        kept_(work.kept.defined() ? in_order(work.kept, order_)
                                  : at::ones({rows_, columns_}, at::kBool)),
        importance_(work.inputs->row_importance()) {
    const at::Tensor diagonal = inverse.upper.diagonal(0, 1, 2);
    shares_ = at::empty(inverse.upper.sizes(), at::kFloat);
    for (int64_t first = 0; first < columns_; first += kBlock) {  // Saves a copy in float64.
      const auto rows = [&](const at::Tensor& all) { return all.slice(1, first, first + kBlock); };
      rows(shares_).copy_(rows(inverse.upper) / rows(diagonal).unsqueeze(2));
    }
    costs_ = (diagonal.amin(1, /*keepdim=*/true) / diagonal).square().to(at::kFloat).contiguous();
    if (!work.quantization) return;
    const QuantScheme& format = work.quantization->format;
    format.grid == Grid::kTrellis ? prepare_trellis(format) : prepare_groups(format);
  }

  /// Returns whether all values stayed finite.
  bool run() {
    const int64_t block = kernels::round_up(kBlock, std::max(1, rule_.pattern.run));
    for (int64_t first = 0; first < columns_; first += block) {
      const int64_t last = std::min(first + block, columns_);
      if (!std::isfinite(values_.slice(2, first, last).sum().item<float>())) return false;
      if (rule_.sparsity > 0 && rule_.pattern.run == 0) prune_block(first, last);
      const at::Tensor errors = at::empty({rows_, last - first}, at::kFloat);
      if (trellis_) {
        trellis_->for_each_run([&](kernels::Range run) { settle_run(run, first, last, errors); });
      } else {
        for_rows(rows_, (last - first) * 16, [&](int64_t row, int64_t end) {
          for (std::vector<float> scratch; row < end; ++row)
            settle(row, first, last, row_of<float>(errors, row), scratch);
        });
      }
      add_products(values_.slice(2, last), errors.unflatten(0, {values_.size(0), -1}),
                   shares_.slice(1, first, last).slice(2, last), -1);
    }
    // `isfinite` would copy a large embedding several times, and raise the peak memory.
    const auto [least, most] = values_.aminmax();
    return std::isfinite(least.item<float>()) && std::isfinite(most.item<float>());
  }

  void store_in(WeightWork& work) const {
    if (work.kept.defined() || rule_.sparsity > 0) work.kept = in_order(kept_, places_);
    if (writer_ || trellis_) {
      work.weight = writer_ ? writer_->finish() : trellis_->finish();
    } else {
      work.repaired = work.transform.fold(in_order(values_.flatten(0, 1), places_));
    }
  }

 private:
  /// A group's quantization parameters are chosen when the sweep first reaches it, from the values
  /// that it has by then.
  void prepare_groups(const QuantScheme& format) {
    writer_.emplace(values_.flatten(0, 1), format);
    costs_by_column_ = in_order(costs_, places_);
    std::vector<bool> is_met(writer_->groups());
    for (const int64_t column : std::span(order_.data_ptr<int64_t>(), columns_)) {
      opens_group_.push_back(!is_met[column / writer_->group_size()]);
      is_met[column / writer_->group_size()] = true;
    }
  }

  void prepare_trellis(const QuantScheme& format) {
    const at::Tensor matrix = values_.flatten(0, 1);
    const double feedback = shares_.norm(2, {2}).square().mean().item<double>() - 1;
    trellis_.emplace(format.group_size < columns_ ? in_order(matrix, places_) : matrix, format,
                     importance_, feedback);
  }

  /// Prunes the fraction of a block that costs least, ranked over all rows.
  void prune_block(int64_t first, int64_t last) {
    const at::Tensor kept = kept_.slice(1, first, last);
    const at::Tensor scores =
        (values_.slice(2, first, last).abs() * costs_.slice(1, first, last).sqrt().unsqueeze(1))
            .flatten(0, 1) *
        kept;
    if (importance_.defined()) scores.mul_(row_factors());
    Cutoff cutoff(rule_.sparsity, [&](const Cutoff::Visit& visit) { visit(scores); });
    kept.logical_and_(cutoff.keep(scores));
  }

  /// The data's importance is trusted only in part, so that no row is pruned away altogether.
  at::Tensor row_factors() const {
    return (importance_ / importance_.mean()).nan_to_num(1).clamp_min(0.01).pow(0.25).unsqueeze(1);
  }

  /// Keeps the N of a row's next M elements that would cost most to prune.
  void prune_run(std::span<const float> values, const float* costs, bool* kept,
                 std::vector<float>& scores) const {
    scores.resize(values.size());
    for (size_t i = 0; i < values.size(); ++i)
      scores[i] = kept[i] ? std::abs(values[i]) * std::sqrt(costs[i]) : -1;
    for (int64_t surplus = std::ssize(values) - rule_.pattern.kept; surplus > 0; --surplus) {
      const auto least = std::ranges::min_element(scores);
      *least = INFINITY;
      kept[least - scores.begin()] = false;
    }
  }

  void open_group(int64_t row, int64_t group, const float* values, const bool* kept,
                  std::vector<float>& members) {
    const int64_t first = group * writer_->group_size();
    const int64_t* const places = places_.data_ptr<int64_t>() + first;
    members.resize(std::min(writer_->group_size(), columns_ - first));
    for (size_t i = 0; i < members.size(); ++i)
      members[i] = kept[places[i]] ? values[places[i]] : 0;
    writer_->set_levels(
        row, group,
        writer_->search(members, row_of<float>(costs_by_column_, row / values_.size(1)) + first));
  }

  void settle(int64_t row, int64_t first, int64_t last, float* errors,
              std::vector<float>& scratch) {
    const int64_t own_hessian = row / values_.size(1);
    float* const values = values_.data_ptr<float>() + row * columns_;
    bool* const kept = row_of<bool>(kept_, row);
    const int64_t* const order = order_.data_ptr<int64_t>();
    const float* const costs = row_of<float>(costs_, own_hessian);
    const float* shares = shares_.data_ptr<float>() + (own_hessian * columns_ + first) * columns_;
    for (int64_t place = first; place < last; ++place, shares += columns_) {
      if (const int run = rule_.pattern.run; run > 0 && place % run == 0)
        prune_run({values + place, values + std::min(place + run, last)}, costs + place,
                  kept + place, scratch);
      float settled = kept[place] ? values[place] : 0;
      if (writer_) {
        if (opens_group_[place])
          open_group(row, order[place] / writer_->group_size(), values, kept, scratch);
        const float level = writer_->put(row, order[place], settled);
        if (kept[place]) settled = level;
      }
      const float error = values[place] - settled;
      values[place] = settled;
      errors[place - first] = error;
      pass_on(error, values, shares, {place + 1, last});
    }
  }

  /// A trellis rounds all rows of a run together.
  void settle_run(kernels::Range run, int64_t first, int64_t last, const at::Tensor& errors) {
    auto* const all = values_.data_ptr<float>();
    auto* const all_errors = errors.data_ptr<float>();
    const float* const all_shares = shares_.data_ptr<float>();
    const int64_t rows_for_each_hessian = values_.size(1);
    std::vector<float> settled(run.end - run.begin);
    for (int64_t place = first; place < last; ++place) {
      for (int64_t row = run.begin; row < run.end; ++row)
        settled[row - run.begin] = all[row * columns_ + place];
      trellis_->put(run, order_.data_ptr<int64_t>()[place], settled);
      for (int64_t row = run.begin; row < run.end; ++row) {
        float* const values = all + row * columns_;
        const float* const shares =
            all_shares + (row / rows_for_each_hessian * columns_ + place) * columns_;
        const float error = values[place] - settled[row - run.begin];
        all_errors[row * (last - first) + place - first] = error;
        pass_on(error, values, shares, {place + 1, last});
      }
    }
  }

  PruningRule rule_;
  at::Tensor order_;   ///< The column at each place of the sweep.
  at::Tensor places_;  ///< The inverse permutation of `order_`.
  at::Tensor values_;
  int64_t rows_;
  int64_t columns_;
  at::Tensor kept_;
  at::Tensor importance_;  ///< Of each row; may be undefined.
  at::Tensor shares_;      ///< The fraction of one column's error that each later column absorbs.
  at::Tensor costs_;       ///< The cost of a squared error in each column, after compensation.
  at::Tensor costs_by_column_;
  std::vector<bool> opens_group_;
  std::optional<CodeWriter> writer_;
  std::optional<TrellisWriter> trellis_;
};

}  // namespace

// Weights make the data count like fewer samples, which a low damping would overfit.
void imply_feedback(nlohmann::json& options) {
  if (options.value("loss_aware", false)) options.emplace("damping", 0.2);
}

at::Tensor starting_point(const WeightWork& work, const InverseHessian& inverse) {
  constexpr double kShareOfFit = 0.75;
  // Whole copies of a large embedding would raise the peak memory.
  constexpr int64_t kRowsAtOnce = 2048;
  const at::Tensor original = work.original.unflatten(0, {inverse.upper.size(0), -1});
  at::Tensor start = at::empty(original.sizes(), at::kFloat);
  for (int64_t row = 0; row < start.size(1); row += kRowsAtOnce) {
    const at::Tensor plain = original.slice(1, row, row + kRowsAtOnce).to(at::kFloat);
    const at::Tensor part = start.slice(1, row, row + kRowsAtOnce);
    part.copy_(in_order(work.transform.unfold(plain), inverse.order));
    // An embedding's rows must keep their values.
    if (!work.corrects_drift || work.is_looked_up || !work.inputs->has_references()) continue;
    const bool is_wide = 2 * start.size(1) < start.size(2);
    const at::Tensor drift = is_wide && !work.inputs->is_reused() ? work.inputs->drift_of(plain)
                                                                  : plain.bmm(work.inputs->drift());
    const at::Tensor pull = work.transform.mix(drift.to(at::kDouble));
    part.add_(in_order(pull, inverse.order).bmm(inverse.upper.mT()).bmm(inverse.upper),
              kShareOfFit);
  }
  return start;
}

bool feed_back_errors(WeightWork& work, const InverseHessian& inverse, const PruningRule& rule,
                      std::string_view consequence) {
  Sweep sweep(work, inverse, rule);
  if (!sweep.run()) {
    append(work.remark, fmt::format("error feedback overflowed, so {}", consequence));
    return false;
  }
  sweep.store_in(work);
  return true;
}

}  // namespace torchsmash
