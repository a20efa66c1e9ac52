#include "torchsmash/config/registry.h"

#include <algorithm>
#include <list>
#include <mutex>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/config/pruna_names.h"
#include "torchsmash/model/selection.h"

// The built-in algorithms, each made by its function `NAME_algorithm`. The per-weight ones run in
// this order, and so do the passes of one phase.
#define TORCHSMASH_FOR_EACH_ALGORITHM(X) \
  /* clang-format off */ \
  X(step_cache) \
  X(compile) \
  X(structured) \
  X(activation_sparsity) \
  X(magnitude) \
  X(random) \
  X(wanda) \
  X(awq) \
  X(smoothquant) \
  X(hadamard) \
  X(sparsegpt) \
  X(rtn) \
  X(hqq) \
  X(gptq) \
  X(half) \
  X(low_rank) \
  X(static_activations) \
  X(mixed_precision) \
  X(distill) \
  X(batcher)               \
  /* clang-format on */

namespace torchsmash {

#define TORCHSMASH_DECLARE(name) Algorithm name##_algorithm();
TORCHSMASH_FOR_EACH_ALGORITHM(TORCHSMASH_DECLARE)

namespace {

using nlohmann::json;

struct Registry {
  std::mutex mutex;
#define TORCHSMASH_MAKE(name) name##_algorithm(),
  std::list<Algorithm> algorithms = {TORCHSMASH_FOR_EACH_ALGORITHM(TORCHSMASH_MAKE)};
};

Registry& algorithm_registry() {
  static Registry registry;
  return registry;
}

const Option& find_option(const Algorithm& algorithm, const std::string& key) {
  const auto found = std::ranges::find(algorithm.options, key, &Option::name);
  if (found != algorithm.options.end()) return *found;
  std::vector<std::string> names = names_of(algorithm.options, &Option::name);
  names.emplace_back(kTargetsKey);
  fail_unknown(algorithm.name + " option", key, names);
}

json parse_value(const Algorithm& algorithm, const Option& option, const json& value) {
  if (std::optional<json> plain = option.parse(value)) return *std::move(plain);
  std::string hint;
  for (const Option& other : algorithm.options) {
    if (value.is_string() && other.default_value.is_string() && !other.is_path() &&
        other.form.empty() && other.parse(value)) {
      hint = fmt::format("; did you mean {}={}?", other.name, value.get<std::string>());
    }
  }
  fail("{}: {} must be {}, not {}{}", algorithm.name, option.name, option.allowed(), shown(value),
       hint);
}

}  // namespace

void add_to_table(Algorithm algorithm) {
  auto& [mutex, algorithms] = algorithm_registry();
  const std::scoped_lock lock(mutex);
  if (std::ranges::count(algorithms, algorithm.name, &Algorithm::name) > 0)
    fail("there is an algorithm {:?} already", algorithm.name);
  const auto last_of_stage =
      std::ranges::find(algorithms.rbegin(), algorithms.rend(), algorithm.stage, &Algorithm::stage);
  algorithms.insert(last_of_stage.base(), std::move(algorithm));
}

std::vector<const Algorithm*> algorithm_table() {
  auto& [mutex, algorithms] = algorithm_registry();
  const std::scoped_lock lock(mutex);
  std::vector<const Algorithm*> table(algorithms.size());
  std::ranges::transform(algorithms, table.begin(), [](const Algorithm& one) { return &one; });
  return table;
}

const Algorithm& find_algorithm(std::string_view name) {
  for (const Algorithm* algorithm : algorithm_table()) {
    if (algorithm->name == normalized(name)) return *algorithm;
  }
  refuse_pruna_name(normalized(name));
  fail_unknown("algorithm", name, names_of(algorithm_table(), &Algorithm::name));
}

json parse_options(const Algorithm& algorithm, const json& given) {
  json options = json::object();
  if (given.is_null()) return options;
  if (!given.is_object()) {
    fail("the options of {} must be a JSON object, not {}", algorithm.name, shown(given));
  }
  json targets = json::object();
  for (const auto& [spelling, value] : given.items()) {
    const std::string key = our_option_name(normalized(spelling));
    if (options.contains(key)) fail("{}: {} is given twice", algorithm.name, key);
    if (key == kTargetsKey || key == "include" || key == "exclude") {
      const json more =
          targets_json(parse_targets(key == kTargetsKey ? value : json{{key, value}}));
      for (const auto& [list, globs] : more.items()) {
        for (const json& glob : globs) targets[list].push_back(glob);
      }
    } else {
      options[key] = parse_value(algorithm, find_option(algorithm, key), value);
    }
  }
  if (!targets.empty() && !algorithm.takes_target_modules)
    fail("{} works on the whole model, and takes no {}", algorithm.name, kTargetsKey);
  if (!targets.empty()) options[kTargetsKey] = targets;
  complete_options(algorithm, options);
  return options;
}

json complete_options(const Algorithm& algorithm, json options) {
  try {
    if (algorithm.imply != nullptr) algorithm.imply(options);
  } catch (const Error& error) {
    fail("{}: {}", algorithm.name, error.what());
  }
  for (const Option& option : algorithm.options) options.emplace(option.name, option.default_value);
  options.emplace(kTargetsKey, json::object());
  return options;
}

}  // namespace torchsmash
