#include "torchsmash/cli/script_outputs.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/logits.h"

namespace torchsmash::cli {
namespace {

OutputKind kind_of(const Model& model, const Batch& batch, Output output) {
  at::Tensor& values = output.values;
  if (!values.is_floating_point()) return OutputKind::kClasses;
  const at::Tensor& first = batch.inputs[0];
  // A model may have squeezed away a batch axis of size 1.
  if (values.dim() == 1 && first.dim() > 0 && first.size(0) == 1) values = values.unsqueeze(0);
  const std::optional<int64_t> axis = known_class_axis(model, batch, output);
  if (!axis) return OutputKind::kValues;
  const bool scores_tokens = !first.is_floating_point() && values.dim() == 3 &&
                             first.max().item<int64_t>() < values.size(*axis);
  return scores_tokens ? OutputKind::kTokenScores : OutputKind::kClassScores;
}

}  // namespace

ScriptOutputs try_first_model(const EvalArguments& arguments, const DataModule& data,
                              const Common& common) {
  std::optional<Model> program =
      data.empty() ? std::nullopt : open_program(arguments.models[0], arguments.method, common);
  if (!program) return {};
  Model& model = *program;
  model.select_output(arguments.output);
  model.set_class_axis(arguments.class_axis);
  const InferenceScope scope(model);
  const c10::IValue output = scope.run(data.batch(0).inputs);
  const at::Tensor scored = select_output(model, output);
  ScriptOutputs found{.kind = kind_of(model, data.batch(0), selected_output(model, output))};
  for (const auto& [path, tensor] : tensors_in(output)) {
    if (arguments.output.empty() && tensor.is_floating_point() && !tensor.is_same(scored))
      found.others.push_back(path);
  }

  const at::Tensor first =
      selected_output(model, output).values.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
  const at::Tensor second =
      selected_output(model, scope.run(data.batch(0).inputs)).values.to(at::kDouble);
  // The optimizer may fuse ops for the second call, which then rounds differently.
  const double tolerance = scored.element_size() < 4 ? 1e-2 : 1e-4;
  if (first.sizes() != second.sizes() ||
      (first - second).norm().gt(tolerance * first.norm()).item<bool>()) {
    warn(
        {fmt::format("{} gives two results for the same input, so it is random or keeps state, "
                     "and its scores include that; if it was traced, trace it again in eval mode",
                     model.name())});
  }
  return found;
}

OtherOutputs::OtherOutputs(const std::vector<std::string>& paths, const DataModule& data) {
  constexpr int64_t kMaxBatches = 32;  // Each output takes a pass of its own.
  for (const std::string& path : paths) {
    const std::shared_ptr<Metric> metric = make_metric("sqnr");
    metric->set_name(fmt::format("sqnr[{}]", path));
    agents_.emplace_back(path, EvaluationAgent(Task(metric, data.spread(kMaxBatches))));
  }
}

void OtherOutputs::add_to(Evaluation& evaluation, Model model) {
  for (auto agent = agents_.begin(); agent != agents_.end();) {
    model.select_output(agent->first);
    try {
      std::ranges::move(agent->second.evaluate(model).metrics,
                        std::back_inserter(evaluation.metrics));
      ++agent;
    } catch (const Error& error) {
      warn({fmt::format("the output {:?} is left out: {}", agent->first, error.what())});
      agent = agents_.erase(agent);
    }
  }
}

}  // namespace torchsmash::cli
