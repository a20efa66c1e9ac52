#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/model/backend.h"

namespace torchsmash {
namespace {

Model cache_steps(const Model& copy, const StepCaching& options) {
  return copy.backend().with_step_cache(options.target_modules, *options.interval);
}

}  // namespace

void StepCaching::declare(OptionList& list) {
  list.add("interval", interval, 3, "the blocks run once in this many calls", {1});
}

Algorithm step_cache_algorithm() {
  return {.name = StepCaching::kName,
          .summary = "Makes a graph reuse the outputs of the included blocks from step to step.",
          .options = options_of<StepCaching>(),
          .pass = Pass{.phase = Phase::kRewrite,
                       .saves_only_time = true,
                       .without_graph = "wrap its blocks in a torchsmash::StepCache",
                       .rewrite = cache_steps}};
}

}  // namespace torchsmash
