// The options of `mixed_precision`, and the algorithms that it runs by default.
#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/config/choice_json.h"
#include "torchsmash/config/recipe.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/passes/mixed_precision/request.h"
#include "torchsmash/passes/mixed_precision/search.h"
#include "torchsmash/passes/pass.h"

namespace torchsmash {
namespace {

using nlohmann::json;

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
      std::ranges::any_of(items_of(all["codebook"]),
                          [](const std::string& item) { return item != "none"; }))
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
  if (has_quantizer(config)) return;
  if (!config.data().empty() && !config.contains(Hadamard::kName)) config.add(Hadamard::kName);
  config.add(config.data().empty() ? Rtn::kName : Gptq::kName);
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
  context.pending =
      search_plan({context.model, context.pending, context.config, file_bytes, context.progress});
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
  text("codebook", "auto", "such as none/nf4/iq4_nl", "their codebooks at 4 bits");
  text("sparsity", "auto", "such as none/2:4/0.7", "their pruning");
  text("activation_bits", "auto", "such as none/8/4", "their static activation quantization");
  list.add(
      {"sensitivity", "auto", "whether each candidate is run", {"auto", "measured", "estimated"}});
  list.add({"distance", "auto", "how outputs are compared", {"auto", "kl", "error"}});
  list.add({"flavor",
            "portable",
            "of the TorchScript file that max_size is for",
            {"portable", "runtime"}});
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
