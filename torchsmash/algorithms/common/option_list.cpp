#include "torchsmash/algorithms/common/option_list.h"

#include "torchsmash/model/selection.h"

namespace torchsmash {

void OptionList::add(Option option, nlohmann::json value) {
  values_[option.name] = std::move(value);
  options_.push_back(std::move(option));
}

void OptionList::add_field(const char* name, nlohmann::json default_value, nlohmann::json value,
                           const char* help, const Allowed& allowed) {
  add({name, std::move(default_value), help, allowed.words, allowed.min, allowed.max,
       allowed.separator},
      std::move(value));
}

void OptionList::add_targets(TargetModules& targets) {
  values_["target_modules"] = targets_json(targets);
  if (source_ != nullptr) targets = parse_targets(source_->at("target_modules"));
}

nlohmann::json OptionList::changes_from(const OptionList& defaults) const {
  nlohmann::json changes = values_;
  for (const auto& [name, value] : defaults.values_.items()) {
    if (changes[name] == value) changes.erase(name);
  }
  return changes;
}

}  // namespace torchsmash
