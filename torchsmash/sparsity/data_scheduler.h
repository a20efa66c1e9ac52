// Schedulers for one numeric setting in the configs of a sparsifier's items, as in torch.ao.
#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "torchsmash/sparsity/data_sparsifier.h"

namespace torchsmash {

/// A subclass overrides `get_schedule_param`, and ends its constructor with `step()`, which sets
/// the values of epoch 0. The sparsifier must outlive the scheduler.
class BaseDataScheduler {
 public:
  BaseDataScheduler(BaseDataSparsifier& sparsifier, std::string schedule_param);
  BaseDataScheduler(const BaseDataScheduler&) = delete;
  BaseDataScheduler& operator=(const BaseDataScheduler&) = delete;
  virtual ~BaseDataScheduler() = default;

  /// Advances to the next epoch, sets each item's value for it, and enables mask updates. The masks
  /// change in the sparsifier's own `step`.
  void step();

  int64_t last_epoch() const { return last_epoch_; }

  /// These map item names to the most recently scheduled values, and to the base values from before
  /// the schedule.
  const std::map<std::string, double>& get_last_param() const { return last_param_; }
  const std::map<std::string, double>& base_param() const { return base_param_; }

  /// The state is the epoch and the base values. Loading them sets the items' values for that
  /// epoch.
  nlohmann::json state_dict() const;
  void load_state_dict(const nlohmann::json& state);

 protected:
  /// Returns the value in `epoch` for the item `name`, whose config had `base` before the schedule.
  virtual double get_schedule_param(const std::string& name, double base, int64_t epoch) const = 0;

 private:
  double base_of(const std::string& name, double current) const;
  void go_to(int64_t epoch, std::map<std::string, double> bases);

  BaseDataSparsifier& sparsifier_;
  std::string schedule_param_;
  int64_t last_epoch_ = -1;
  std::map<std::string, double> base_param_;
  std::map<std::string, double> last_param_;
};

struct CubicOptions {
  double initial_level = 0;
  int64_t begin = 0;     ///< The last epoch at the initial level.
  int64_t steps = 1000;  ///< The epochs from `begin` until the item's own level is reached.
};

/// Gradual pruning: raises `sparsity_level` fast at first and slowly at the end (Zhu and Gupta
/// 2017): `base + (initial_level - base) * (1 - (epoch - begin) / steps)^3`.
class CubicDataScheduler final : public BaseDataScheduler {
 public:
  explicit CubicDataScheduler(BaseDataSparsifier& sparsifier, const CubicOptions& options = {});

 private:
  double get_schedule_param(const std::string& name, double base, int64_t epoch) const override;

  CubicOptions options_;
};

/// Sets each value to `base * factor(epoch)`.
class LambdaDataScheduler final : public BaseDataScheduler {
 public:
  LambdaDataScheduler(BaseDataSparsifier& sparsifier, std::function<double(int64_t)> factor,
                      std::string schedule_param = "sparsity_level");

 private:
  double get_schedule_param(const std::string& name, double base, int64_t epoch) const override;

  std::function<double(int64_t)> factor_;
};

}  // namespace torchsmash
