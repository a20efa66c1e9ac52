#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace torchsmash {

/// Reads the energy counters of the CPUs (RAPL) and GPUs (NVML). They cover the whole machine, not
/// only this process.
class EnergyMeter {
 public:
  /// If `powercap` has no readable RAPL counters, the meter assumes `watts` for each busy core.
  /// With `reads_gpus`, it throws unless NVML is available.
  EnergyMeter(const std::filesystem::path& powercap, double watts, bool reads_gpus);

  double joules_of(const std::function<void()>& work) const;

  /// Names the counters in use, such as "RAPL + NVML".
  const std::string& source() const { return source_; }
  bool is_estimate() const { return is_estimate_; }

 private:
  struct Counter {
    std::function<double()> joules;
    double wraps_at = 0;
  };

  void add_rapl(const std::filesystem::path& powercap);
  void add_nvml();

  std::vector<Counter> counters_;
  std::string source_;
  bool is_estimate_;
};

}  // namespace torchsmash
