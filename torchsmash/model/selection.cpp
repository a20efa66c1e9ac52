#include "torchsmash/model/selection.h"

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"

namespace torchsmash {
namespace {

std::string module_path(const std::string& name) {
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

bool matches(const std::string& glob, const Layer& layer) {
  return layer.is_parameter && std::ranges::any_of(layer.names, [&](const std::string& name) {
           const std::string owner = module_path(name);
           // An item of a list, such as one of a stack of experts, belongs to the list's module
           // too.
           const bool is_item =
               name.find_first_not_of("0123456789", owner.size() + 1) == std::string::npos;
           return matches_glob(glob, name) || matches_glob(glob, owner) ||
                  (is_item && matches_glob(glob, module_path(owner)));
         });
}

bool matches_any(const std::string& glob, const std::vector<Layer>& layers) {
  return std::ranges::any_of(layers, [&](const Layer& layer) { return matches(glob, layer); });
}

/// The glob that was probably meant.
std::string suggestion(const std::string& glob, const std::vector<Layer>& layers) {
  for (const std::string& wider : {glob + ".*", "*." + glob, "*." + glob + ".*"}) {
    if (matches_any(wider, layers)) return wider;
  }
  std::vector<std::string> paths = {"*"};
  for (const Layer& layer : layers) {
    for (const std::string& name : layer.names) {
      if (layer.is_parameter) paths.push_back(module_path(name).empty() ? name : module_path(name));
    }
  }
  return nearest(glob, paths);
}

std::vector<std::string> parse_globs(const std::string& key, const nlohmann::json& value) {
  if (value.is_string()) return {value.get<std::string>()};
  if (!value.is_array() || !std::ranges::all_of(value, &nlohmann::json::is_string)) {
    fail("target_modules.{} must be a list of globs, not {}", key, value.dump());
  }
  return value.get<std::vector<std::string>>();
}

}  // namespace

std::vector<bool> select(const std::vector<Layer>& layers, const TargetModules& targets) {
  std::vector<bool> chosen(layers.size(), targets.include.empty());
  const auto mark = [&](const std::vector<std::string>& globs, bool value) {
    for (const std::string& glob : globs) {
      if (!matches_any(glob, layers)) {
        fail("the pattern {:?} matches no weight; did you mean {:?}?", glob,
             suggestion(glob, layers));
      }
      for (size_t i = 0; i < layers.size(); ++i) {
        if (matches(glob, layers[i])) chosen[i] = value;
      }
    }
  };
  mark(targets.include, true);
  mark(targets.exclude, false);
  return chosen;
}

TargetModules parse_targets(const nlohmann::json& value) {
  TargetModules targets;
  if (value.is_null()) return targets;
  if (!value.is_object()) {
    fail("target_modules must be an object with include and exclude, not {}", value.dump());
  }
  for (const auto& [key, globs] : value.items()) {
    if (normalized(key) == "include") {
      targets.include = parse_globs(key, globs);
      if (targets.include.empty())
        fail("target_modules.include is empty; leave it out to choose all");
    } else if (normalized(key) == "exclude") {
      targets.exclude = parse_globs(key, globs);
    } else {
      fail_unknown("target_modules key", key, {"include", "exclude"});
    }
  }
  return targets;
}

nlohmann::json targets_json(const TargetModules& targets) {
  nlohmann::json value = nlohmann::json::object();
  if (!targets.include.empty()) value["include"] = targets.include;
  if (!targets.exclude.empty()) value["exclude"] = targets.exclude;
  return value;
}

}  // namespace torchsmash
