#include "torchsmash/sparsity/data_scheduler.h"

#include <algorithm>
#include <cmath>

#include "torchsmash/base/fail.h"

namespace torchsmash {

using nlohmann::json;

BaseDataScheduler::BaseDataScheduler(BaseDataSparsifier& sparsifier, std::string schedule_param)
    : sparsifier_(sparsifier), schedule_param_(std::move(schedule_param)) {}

void BaseDataScheduler::step() { go_to(last_epoch_ + 1, {}); }

// The item remembers its base, so that a second scheduler does not mistake a scheduled value for
// it. A value that no scheduler set is the caller's new base.
double BaseDataScheduler::base_of(const std::string& name, double current) const {
  const json record =
      sparsifier_.state(name).values.value("scheduled_" + schedule_param_, json::object());
  if (record.contains("base") && record.value("last", json()) == current)
    return record["base"].get<double>();
  return last_param_.contains(name) && last_param_.at(name) == current ? base_param_.at(name)
                                                                       : current;
}

void BaseDataScheduler::go_to(int64_t epoch, std::map<std::string, double> bases) {
  std::map<std::string, double> values;
  for (const std::string& name : sparsifier_.names()) {
    const json current = sparsifier_.config(name).value(schedule_param_, json());
    if (!current.is_number())
      fail("the config of {:?} has no number {:?} to schedule", name, schedule_param_);
    const double base = bases.emplace(name, base_of(name, current.get<double>())).first->second;
    values[name] = get_schedule_param(name, base, epoch);
    if (!std::isfinite(values[name]))
      fail("the schedule gives {} for {:?} in epoch {}", values[name], name, epoch);
  }
  for (const auto& [name, value] : values) {
    sparsifier_.config(name)[schedule_param_] = value;
    sparsifier_.state(name).values["scheduled_" + schedule_param_] = {{"base", bases.at(name)},
                                                                      {"last", value}};
  }
  sparsifier_.enable_mask_update(true);
  last_epoch_ = epoch;
  base_param_ = std::move(bases);
  last_param_ = std::move(values);
}

json BaseDataScheduler::state_dict() const {
  return {{"schedule_param", schedule_param_},
          {"last_epoch", last_epoch_},
          {"base_param", base_param_}};
}

void BaseDataScheduler::load_state_dict(const json& state) {
  try {
    if (state.at("schedule_param") != schedule_param_) {
      fail("the state is of a schedule for {}, not for {:?}", state.at("schedule_param").dump(),
           schedule_param_);
    }
    go_to(state.at("last_epoch").get<int64_t>(),
          state.at("base_param").get<std::map<std::string, double>>());
  } catch (const json::exception& error) {
    fail("this is not a scheduler's state: {}", first_line(error));
  }
}

CubicDataScheduler::CubicDataScheduler(BaseDataSparsifier& sparsifier, const CubicOptions& options)
    : BaseDataScheduler(sparsifier, "sparsity_level"), options_(options) {
  if (options.steps < 1) fail("a cubic schedule needs at least one step, not {}", options.steps);
  step();
}

double CubicDataScheduler::get_schedule_param(const std::string& /*name*/, double base,
                                              int64_t epoch) const {
  const double done =
      static_cast<double>(epoch - options_.begin) / static_cast<double>(options_.steps);
  const double target = std::clamp(base, 0.0, 1.0);
  const double start = std::clamp(options_.initial_level, 0.0, target);
  return target + (start - target) * std::pow(1 - std::clamp(done, 0.0, 1.0), 3);
}

LambdaDataScheduler::LambdaDataScheduler(BaseDataSparsifier& sparsifier,
                                         std::function<double(int64_t)> factor,
                                         std::string schedule_param)
    : BaseDataScheduler(sparsifier, std::move(schedule_param)), factor_(std::move(factor)) {
  if (!factor_) fail("the schedule's function is empty");
  step();
}

double LambdaDataScheduler::get_schedule_param(const std::string& /*name*/, double base,
                                               int64_t epoch) const {
  return base * factor_(epoch);
}

}  // namespace torchsmash
