#include "torchsmash/evaluation/energy_meter.h"

#include <dlfcn.h>

#include <ctime>
#include <fstream>
#include <optional>

#include "torchsmash/base/fail.h"

namespace torchsmash {
namespace {

namespace fs = std::filesystem;

/// Reads a file that holds microjoules.
std::optional<double> read_joules(const fs::path& path) {
  double microjoules = 0;
  if (!(std::ifstream(path) >> microjoules)) return std::nullopt;
  return microjoules / 1e6;
}

/// NVML comes with the driver, so it is loaded at run time. Its functions return 0 on success.
template <typename... Arguments>
void call_nvml(const char* name, Arguments... arguments) {
  static void* const library = ::dlopen("libnvidia-ml.so.1", RTLD_NOW);
  void* function = library == nullptr ? nullptr : ::dlsym(library, name);
  if (function == nullptr)
    fail_system("a GPU's energy is read through NVML, whose {} is not here", name);
  if (const int code = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...); code != 0)
    fail_system("{} fails with code {}", name, code);
}

}  // namespace

EnergyMeter::EnergyMeter(const fs::path& powercap, double watts, bool reads_gpus) {
  add_rapl(powercap);
  is_estimate_ = counters_.empty();
  source_ =
      is_estimate_ ? fmt::format("CPU time at {} W a core, as RAPL cannot be read", watts) : "RAPL";
  if (is_estimate_)
    counters_.push_back(
        {[watts] { return watts * static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }});
  if (reads_gpus) add_nvml();
}

void EnergyMeter::add_rapl(const fs::path& powercap) {
  std::error_code absent;
  for (const fs::path& zone : fs::directory_iterator(powercap, absent)) {
    std::string name;
    std::ifstream(zone / "name") >> name;
    // Other zones are parts or sums of these. AMD's zones are also named intel-rapl.
    if (!zone.filename().string().starts_with("intel-rapl:") ||
        (!name.starts_with("package") && name != "dram"))
      continue;
    const fs::path counter = zone / "energy_uj";
    if (!read_joules(counter)) continue;
    const auto read = [counter] {
      if (const std::optional<double> joules = read_joules(counter)) return *joules;
      fail_system("cannot read '{}'", counter.string());
    };
    counters_.push_back({read, read_joules(zone / "max_energy_range_uj").value_or(0)});
  }
}

void EnergyMeter::add_nvml() {
  call_nvml("nvmlInit_v2");
  unsigned count = 0;
  call_nvml("nvmlDeviceGetCount_v2", &count);
  for (unsigned i = 0; i < count; ++i) {
    void* device = nullptr;
    call_nvml("nvmlDeviceGetHandleByIndex_v2", i, &device);
    counters_.push_back({[device] {
      unsigned long long millijoules = 0;
      call_nvml("nvmlDeviceGetTotalEnergyConsumption", device, &millijoules);
      return static_cast<double>(millijoules) / 1e3;
    }});
  }
  source_ += " + NVML";
}

double EnergyMeter::joules_of(const std::function<void()>& work) const {
  std::vector<double> before;
  before.reserve(counters_.size());
  for (const Counter& counter : counters_) before.push_back(counter.joules());
  work();
  double sum = 0;
  for (size_t i = 0; i < counters_.size(); ++i) {
    const double used = counters_[i].joules() - before[i];
    sum += used < 0 ? used + counters_[i].wraps_at : used;
  }
  return sum;
}

}  // namespace torchsmash
