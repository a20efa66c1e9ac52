#include "torchsmash/model/draft.h"

#include "torchsmash/script/constants.h"
#include "torchsmash/script/parametrizations.h"
#include "torchsmash/script/stacks.h"
#include "torchsmash/script/step_state.h"

namespace torchsmash {

Draft::Draft(const Model& original, const std::function<jit::Module(jit::Module)>& rewrite)
    : original_(original), model_(original) {
  model_.use_batcher(std::nullopt);
  model_.use_cuda_graphs(false);  // A replay would pass the observers by.
  if (!original.is_script()) return;
  jit::Module copy = copy_structure(original.script());
  if (rewrite) copy = copy_structure(rewrite(copy));
  step_interval_ = set_step_interval(copy, 1);
  lift_constants(copy);
  fold_parametrizations(copy);
  split_stacks(copy);
  run_unoptimized(copy);
  model_ = Model(copy, original.method());
  model_.set_name(original.name());
  model_.select_output(original.selected_output());
  model_.set_class_axis(original.class_axis());
  model_.set_example_inputs(original.example_inputs());
  for (const auto& [name, text] : original.attachments()) model_.attach(name, text);
}

void Draft::commit() const {
  if (!original_.is_script()) return;
  set_step_interval(model_.script(), step_interval_);
  replace_contents(original_.script(), model_.script());
}

}  // namespace torchsmash
