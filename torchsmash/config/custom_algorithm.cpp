// Checks a user's algorithm, and registers it with safe settings and with an `apply` that cannot
// change the model and whose results are checked.
#include <set>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/config/config.h"
#include "torchsmash/config/pruna_names.h"
#include "torchsmash/config/registry.h"

namespace torchsmash {
namespace {

bool is_plain_name(const std::string& name) {
  return !name.empty() &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string::npos;
}

/// An algorithm without the function of its kind would be accepted, and do nothing.
bool has_its_function(const Algorithm& algorithm) {
  const bool takes_weights = algorithm.apply != nullptr || algorithm.make_pruner != nullptr;
  if (!algorithm.pass)
    return takes_weights && algorithm.stage != Stage::kNone &&
           (algorithm.make_pruner == nullptr || algorithm.stage == Stage::kPrune);
  const Pass& pass = *algorithm.pass;
  return !takes_weights && algorithm.stage == Stage::kNone &&
         (pass.phase == Phase::kRewrite ? pass.rewrite != nullptr
          : pass.phase == Phase::kServe ? pass.serve != nullptr
                                        : pass.run != nullptr);
}

void vet_options(Algorithm& algorithm) {
  std::set<std::string> taken = {"name", "include", "exclude", kTargetsKey};
  for (Option& option : algorithm.options) {
    if (!is_plain_name(option.name) || our_option_name(option.name) != option.name ||
        !taken.insert(option.name).second)
      fail("cannot register {:?}: the option name {:?} is taken, or has more than a-z, 0-9 and _",
           algorithm.name, option.name);
    // Its field may be an int.
    if (option.default_value.is_number_integer() && option.most == INT64_MAX)
      option.most = INT32_MAX;
    if (!option.parse(option.default_value))
      fail("cannot register {:?}: the default of {:?}, {}, is no flag, text or number in its range",
           algorithm.name, option.name, shown(option.default_value));
  }
}

void apply_checked(const Algorithm& algorithm, WeightWork& work, OptionValues options) {
  const std::vector<int64_t> shape = work.original.sizes().vec();
  const bool had_weight = work.weight.has_value();
  work.original = work.original.clone();  // It may be a view of the model's own tensor.
  try {
    algorithm.apply(work, options);
  } catch (const Error&) {
    throw;
  } catch (const std::bad_optional_access&) {
    fail("it read an empty optional; `work.inputs` is set only with `Algorithm::needs`");
  } catch (const std::exception& error) {
    fail("{}", first_line(error));
  }
  if (algorithm.stage < Stage::kQuantize && work.weight && !had_weight)
    fail("only a quantizer may set `work.weight`");
  if (work.weight && work.weight->shape != shape)
    fail("its result has shape {}, not {}", work.weight->shape, shape);
  if (algorithm.stage == Stage::kQuantize && !work.weight && work.remark.empty())
    work.remark = algorithm.name + " gave no result";
}

}  // namespace

void register_algorithm(Algorithm algorithm) {
  const std::string& name = algorithm.name;
  if (!is_plain_name(name) || name == "algorithms" || name == "strict" || name == kTargetsKey ||
      !pruna_algorithm_of(name).empty())
    fail(
        "cannot register {:?}: a name has only a-z, 0-9 and _, and is no config key, ours or "
        "Pruna's",
        name);
  if (!has_its_function(algorithm))
    fail(
        "cannot register {:?}: it needs a stage and `apply`, or else a pass with the function of "
        "its phase",
        name);
  vet_options(algorithm);
  algorithm.takes_all_rows = true;
  if (algorithm.needs != nullptr)
    algorithm.takes_inner_layers_only = true;  // An embedding has no inputs.
  if (algorithm.apply != nullptr) algorithm.apply = std::bind_front(apply_checked, algorithm);
  add_to_table(std::move(algorithm));
}

}  // namespace torchsmash
