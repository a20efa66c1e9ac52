// The options of `mixed_precision`, its search, and the algorithms that it runs by default.
#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/config/choice_json.h"
#include "torchsmash/config/recipe.h"
#include "torchsmash/config/report_text.h"
#include "torchsmash/data/hold_out.h"
#include "torchsmash/evaluation/agent.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/scoped_float32.h"
#include "torchsmash/passes/mixed_precision/budget_solver.h"
#include "torchsmash/passes/mixed_precision/export_target.h"
#include "torchsmash/passes/mixed_precision/request.h"
#include "torchsmash/passes/mixed_precision/solver.h"
#include "torchsmash/passes/pass.h"

namespace torchsmash {
namespace {

using nlohmann::json;

/// Tells whether weights keep a metric within its allowed loss.
class MetricGate {
 public:
  MetricGate(const Model& model, const QualityGate& gate, const DataModule& data)
      : model_(model), inputs_(data.batch(0).inputs), agent_(Task(gate.metric, data)) {
    const ScopedFloat32 as_float32(model_, inputs_);
    Evaluation first = agent_.evaluate(model_);
    if (first.metrics.empty())
      first = agent_.evaluate(model_);  // A pairwise metric, against itself.
    if (first.metrics.size() != 1) fail("max_drop takes one metric, not {:?}", gate.metric);
    original_ = first.metrics[0];
    if (std::isinf(original_.value))
      fail("the original's {} is infinite, so max_drop cannot use it", original_.name);
    if (gate.is_relative && original_.value == 0)
      fail("the original's {0} is 0, so give max_drop as a plain amount, as in {0}=0.05",
           original_.name);
    allowed_ = gate.is_relative ? gate.drop * std::abs(original_.value) : gate.drop;
  }

  /// Evaluates the metric for `SearchReport::quality`. Returns null if the model no longer runs, or
  /// gives NaN.
  json score(const PendingModel& pending) {
    const ScopedFloat32 as_float32(model_, inputs_);
    const ScopedWeights scoped_weights(pending);
    try {
      const MetricResult result = agent_.evaluate(model_).metrics.at(0);
      const double drop = original_.higher_is_better ? original_.value - result.value
                                                     : result.value - original_.value;
      return {{"metric", result.name},
              {"original", original_.value},
              {"value", result.value},
              {"drop", drop},
              {"allowed", allowed_},
              {"stderr", result.standard_error ? json(*result.standard_error) : nullptr}};
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::kBadInput) throw;
      return nullptr;
    }
  }

  bool passes(const json& quality) const {
    return !quality.is_null() && quality["drop"].get<double>() <= allowed_ + 1e-12;
  }

 private:
  const Model& model_;
  std::vector<at::Tensor> inputs_;
  EvaluationAgent agent_;
  MetricResult original_;
  double allowed_ = 0;
};

/// Finds the best weights within the budgets. It does not change the model.
class Search {
 public:
  explicit Search(const SearchInputs& inputs)
      : request_(inputs.request),
        analysis_(inputs),
        problem_(analysis_.problem()),
        solver_(inputs, analysis_) {}

  PendingModel run(std::optional<MetricGate>& metric_gate) {
    analysis_.price_smallest();
    solver_.check_reachable(/*knows_times=*/false);
    const std::vector<std::string> warnings = analysis_.complete(report_);
    solver_.check_reachable(/*knows_times=*/true);
    Build best =
        metric_gate ? smallest_that_passes(*metric_gate) : solver_.upgraded(solver_.fit(INFINITY));
    report_.chosen = {best.file_bytes, problem_.sum(best.choice, &Cost::loss)};
    report_.utilization = problem_.utilization(best.choice);
    report_.utilization.total +=
        best.weights - std::exchange(report_.utilization.weights, best.weights);
    if (std::isfinite(request_.limits.milliseconds)) report_.milliseconds = best.milliseconds;
    sweep(best.file_bytes - problem_.sum(best.choice, &Cost::bytes));
    SmashReport& result = best.pending.report;
    result.warnings.insert(result.warnings.end(), warnings.begin(), warnings.end());
    result.plan = analysis_.plan_of(best.choice);
    result.search = report_;
    return std::move(best.pending);
  }

 private:
  double least_bytes() const { return problem_.sum(problem_.least(&Cost::bytes), &Cost::bytes); }

  /// Bisects the size. Only a build that has passed is ever returned.
  Build smallest_that_passes(MetricGate& metric_gate) {
    constexpr double kPrecision = 1.02;
    std::optional<Build> best;
    const auto attempt = [&](double max_weights) {
      Build built = solver_.fit(max_weights);
      const nlohmann::json quality = metric_gate.score(built.pending);
      const bool passes = metric_gate.passes(quality);
      if (passes || !best) report_.quality = quality;
      if (passes && (!best || built.weights < best->weights)) best = std::move(built);
      return passes;
    };
    const double least = least_bytes();
    double low = least;
    double high = std::min(solver_.limits(INFINITY).weights,
                           problem_.sum(problem_.least(&Cost::loss), &Cost::bytes));
    while (high > kPrecision * low) {
      const double middle = std::sqrt(low * high);
      if (attempt(middle)) {
        high = std::min(middle, problem_.sum(best->choice, &Cost::bytes));
      } else {
        low = middle;
      }
    }
    if (low == least) attempt(least);
    if (!best && !attempt(INFINITY))
      fail_budget("max_drop cannot be met: even the best plan within the budgets gives {}",
                  report_.quality.is_null() ? "NaN" : quality_text(report_.quality));
    return *std::move(best);
  }

  /// Computes the size-loss curve, from the smallest plan up to about 8 bits or to the chosen plan.
  void sweep(double overhead) {
    constexpr int kPoints = 12;
    const double low = least_bytes();
    const double high = std::min(std::max(4 * low, report_.chosen.file_bytes),
                                 problem_.sum(problem_.least(&Cost::loss), &Cost::bytes));
    for (int i = 0; i < kPoints; ++i) {
      const double weights = low * std::pow(std::max(1.0, high / low), i / (kPoints - 1.0));
      const std::optional<Choice> choice = solve(problem_, {.weights = weights});
      if (!choice) continue;
      const SearchReport::Point point{problem_.sum(*choice, &Cost::bytes) + overhead,
                                      problem_.sum(*choice, &Cost::loss)};
      if (report_.curve.empty() || point.loss < report_.curve.back().loss)
        report_.curve.push_back(point);
    }
  }

  const Request& request_;
  SensitivityAnalysis analysis_;
  const Problem& problem_;
  BudgetSolver solver_;
  SearchReport report_;
};

void imply_search(json& options) {
  json all = options;
  for (const Option& option : options_of<MixedPrecision>())
    all.emplace(option.name, option.default_value);
  const bool replays = !all["plan"].get<std::string>().empty();
  if (Request(all).has_budget() && replays)
    fail("a plan is replayed as it is, so it takes no budget");
  for (const char* key : {"bits", "group_size", "codebook", "sparsity", "activation_bits"}) {
    if (replays && !items_of(all[key]).empty())
      fail("a plan is replayed as it is, so it takes no list for {}", key);
    for (const std::string& item : items_of(all[key])) {
      json choice = {{"bits", 4}};
      choice.update(key == std::string_view("sparsity") ? sparsity_keys(item) : json{{key, item}});
      parse_choice(choice);
    }
  }
  const std::vector<std::string> bits = items_of(all["bits"]);
  if (!bits.empty() && std::ranges::count(bits, "4") == 0 &&
      std::ranges::any_of(items_of(all["codebook"]), [](const std::string& item) {
        return item != "none" && item != "trellis";
      }))
    fail("a codebook means 4 bits, which are not among the bits");
}

Needs search_needs(OptionValues options) {
  return Request(options.json).has_budget() ? Needs::kInputs : Needs::kNothing;
}

void resolve_search(SmashConfig& config) {
  const json options = config.get(MixedPrecision::kName);
  const Request request(options);
  for (const char* name : {LowRank::kName, Distill::kName}) {
    if (request.has_budget() && config.contains(name))
      fail(
          "the search of mixed_precision cannot foresee what {0} does; save its plan first, and "
          "give that with {0}",
          name);
  }
  if (request.gate && config.contains(Structured::kName))
    fail("max_drop would not count what structured loses; run structured first, and measure it");
  if (const auto path = options.at("plan").get<std::string>(); !path.empty())
    config.set_plan(Plan::from_file(path));
  if (request.has_budget() == config.plan().has_value())
    fail("mixed_precision needs either a plan or a budget, such as max_size=80MB");
  if (config.plan() && !config.plan()->export_target.empty() && options.at("for") == "none")
    config.set("mixed_precision.for", config.plan()->export_target);
  const ExportTarget* target = export_target_of(config.get(MixedPrecision::kName));
  if (target != nullptr) target->check(config);
  if (has_quantizer(config)) return;
  if (target == nullptr && !config.data().empty() && !config.contains(Hadamard::kName))
    config.add(Hadamard::kName);
  config.add(config.data().empty() ? Rtn::kName : "gptq:drift=true,loss_aware=true");
}

void run_search(const PassContext& context, OptionValues options) {
  const Flavor flavor =
      options.json.at("flavor") == "runtime" ? Flavor::kRuntime : Flavor::kPortable;
  const auto file_bytes = [&](const PendingModel& pending) {
    const ScopedWeights scoped_weights(pending);
    Model saved = context.model;
    finish_model(saved, context.config, pending.report);
    return saved.backend().file_bytes(saved.attachments(), flavor);
  };
  const DataModule all = context.config.data();
  SearchInputs inputs{context.model,         context.pending,       context.config,
                      Request(options.json), all.for_calibration(), file_bytes,
                      context.progress};
  std::optional<MetricGate> metric_gate;
  if (inputs.request.gate) {
    DataModule held_out = all.test();
    if (all.train().empty() && all.validation().empty()) {
      if (all.size() < 2)
        fail("max_drop is checked on data that is held out, so it needs two or more batches");
      std::tie(held_out, inputs.data) = hold_out(all);
    }
    metric_gate.emplace(inputs.model, *inputs.request.gate, held_out);
  }
  const ExportTarget* target = export_target_of(options.json);
  if (target != nullptr) target->check(context.model, context.pending);
  context.pending = Search(inputs).run(metric_gate);
  if (target != nullptr) context.pending.report.plan->export_target = target->name;
}

}  // namespace

void MixedPrecision::declare(OptionList& list) {
  // These are text with units or lists, which `Request` and `items_of` read.
  const auto text = [&](const char* name, const char* usual, const char* form, const char* help,
                        json value = nullptr) {
    list.add({.name = name, .default_value = usual, .help = help, .form = form}, std::move(value));
  };
  const auto budget = [&](const char* name, std::optional<double> amount, const char* form,
                          const char* help) {
    text(name, "none", form, help, amount ? json(*amount) : json());
  };
  budget("max_size", max_size, "such as 80MB", "of the saved file");
  text("max_drop", "none", "such as accuracy=1%", "finds the smallest model that loses no more",
       max_drop);
  budget("max_weights", max_weights, "such as 80MB", "of all stored tensors");
  budget("max_activation", max_activation, "such as 1MB", "of the largest activation");
  budget("max_peak", max_peak, "such as 1MB", "of the activations that are alive together");
  budget("max_total", max_total, "such as 80MB", "of the weights and that peak");
  budget("max_bops", max_bops, "such as 50G", "bit operations for a sample");
  budget("max_latency", max_latency, "such as 20ms",
         "of a call on the first batch, on this machine");
  text("bits", "auto", "such as 2/4/8/16", "the candidates' bit widths", bits);
  text("group_size", "auto", "such as 32/128/row", "their group sizes");
  text("codebook", "auto", "such as none/iq4_nl/trellis", "their codebooks");
  text("sparsity", "auto", "such as none/2:4/0.7", "their pruning");
  text("activation_bits", "auto", "such as none/8/4", "their static activation quantization");
  list.add(
      {"sensitivity", "auto", "whether each candidate is run", {"auto", "measured", "estimated"}});
  list.add({"distance", "auto", "how outputs are compared", {"auto", "kl", "error"}});
  list.add({"flavor",
            "portable",
            "of the TorchScript file that max_size is for",
            {"portable", "runtime"}});
  list.add({"for", "none", "an export that must hold the result", {"none", "gguf", "vllm"}},
           export_target.empty() ? json() : json(export_target));
  list.add({"plan", "", "replays this instead of a search"});
}

Algorithm mixed_precision_algorithm() {
  return {.name = MixedPrecision::kName,
          .summary =
              "Chooses each weight's format and sparsity under a budget, for the other algorithms.",

          .options = options_of<MixedPrecision>(),
          .imply = imply_search,
          .needs = search_needs,
          .file_option = "plan",
          .pass = Pass{.phase = Phase::kPlan, .resolve = resolve_search, .run = run_search}};
}

}  // namespace torchsmash
