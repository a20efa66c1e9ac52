#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace torchsmash {

/// Reads the energy counters of the processors and GPUs. They count for the whole
/// machine, not for this process.
class EnergyMeter {
 public:
  /// Without readable RAPL counters in `powercap`, it takes `watts` for each busy core.
  /// With `reads_gpus`, it throws unless NVML answers.
  EnergyMeter(const std::filesystem::path& powercap, double watts, bool reads_gpus);

  double joules_of(const std::function<void()>& work) const;

  /// Such as "RAPL + NVML".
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
