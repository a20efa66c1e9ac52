#include "torchsmash/algorithms/common/scored_pruning.h"

#include <cmath>

#include "torchsmash/base/fail.h"
#include "torchsmash/sparsity/blocks.h"
#include "torchsmash/sparsity/cutoff.h"

namespace torchsmash {
namespace {

/// Prunes to an N:M pattern, or else a fraction of the blocks, ranked within each weight or
/// globally. A pattern always comes with blocks of one element, and with no global scope.
class ScoredPruner final : public Pruner {
 public:
  ScoredPruner(Scorer scorer, const std::vector<const WeightRows*>& weights,
               const PruningRule& rule, const ProgressCallback& progress)
      : scorer_(std::move(scorer)), rule_(rule) {
    if (rule_.pattern.run != 0) return;
    const auto holds_block = [&](const WeightRows* weight) {
      return weight->rows() >= rule_.block[0] && weight->columns() >= rule_.block[1];
    };
    if (std::ranges::none_of(weights, holds_block)) {
      fail("block={} is larger than every weight; '{}', for one, has {} outputs of {} inputs",
           fmt::join(rule_.block, "x"), weights[0]->name, weights[0]->rows(),
           weights[0]->columns());
    }
    if (rule_.scope == Scope::kGlobal) find_cutoff(weights, progress);
  }

  int64_t row_multiple() const override { return rule_.block[0]; }

  at::Tensor keep(const WeightRows& weight, int64_t first, const at::Tensor& values) override {
    if (rule_.pattern.run != 0) return keep_within_rows(scorer_(weight, first, values), rule_);
    if (rule_.scope == Scope::kLayer && first == 0) find_cutoff({&weight}, {});
    return fill_blocks(cutoff_->keep(scores_of(weight, first, values)), rule_.block,
                       values.sizes());
  }

 private:
  at::Tensor scores_of(const WeightRows& weight, int64_t first, const at::Tensor& values) const {
    return block_means(scorer_(weight, first, values), rule_.block);
  }

  void find_cutoff(const std::vector<const WeightRows*>& weights,
                   const ProgressCallback& progress) {
    Progress done{.stage = "Ranking weights"};
    for (const WeightRows* weight : weights) done.total += 2 * weight->elements();
    cutoff_.emplace(rule_.sparsity, [&](const Cutoff::Visit& visit) {
      for (const WeightRows* weight : weights) {
        weight->for_each_row_block(rule_.block[0], [&](int64_t first, const at::Tensor& values) {
          visit(scores_of(*weight, first, values));
          done.done += values.numel();
          if (progress) progress(done);
        });
      }
    });
  }

  Scorer scorer_;
  PruningRule rule_;
  std::optional<Cutoff> cutoff_;
};

}  // namespace

// A final partial group of at most N elements keeps them all.
at::Tensor keep_within_rows(const at::Tensor& scores, const PruningRule& rule) {
  const int64_t columns = scores.size(1);
  const int64_t dropped = std::llrint(rule.sparsity * static_cast<double>(columns));
  const auto [kept, run] = rule.pattern.run == 0
                               ? std::array{columns - dropped, columns}
                               : std::array<int64_t, 2>{rule.pattern.kept, rule.pattern.run};
  return ranks_in_blocks(-scores, {1, run}).lt(kept);
}

void imply_pruning(nlohmann::json& options) {
  const std::string pattern = options.value("pattern", "none");
  if (pattern == "none") return;
  const auto [kept, run] = split_pair(pattern);
  if (kept >= run) fail("pattern={} prunes nothing: N:M keeps N of every M weights", pattern);
  if (options.value("block", "1x1") != "1x1" || options.value("scope", "layer") != "layer") {
    fail("pattern={} chooses within each run, and takes no block or global scope", pattern);
  }
  const double sparsity = 1 - static_cast<double>(kept) / static_cast<double>(run);
  if (std::abs(options.value("sparsity", sparsity) - sparsity) > 0.005) {
    fail("pattern={} means sparsity={:.4g}, not {}", pattern, sparsity, options["sparsity"].dump());
  }
  options["sparsity"] = sparsity;
}

std::unique_ptr<Pruner> make_scored_pruner(Scorer scorer,
                                           const std::vector<const WeightRows*>& weights,
                                           const PruningRule& rule,
                                           const ProgressCallback& progress) {
  return std::make_unique<ScoredPruner>(std::move(scorer), weights, rule, progress);
}

}  // namespace torchsmash
