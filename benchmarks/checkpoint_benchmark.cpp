// The time and peak resident memory of pruning and quantizing a 5 GB checkpoint, and of exporting
// the result. It needs 20 GB in the folder for temporary files.
#include <fmt/format.h>

#include <iostream>

#include "benchmarks/interleave.h"
#include "benchmarks/peak_memory.h"
#include "torchsmash/io/safetensors.h"
#include "torchsmash/torchsmash.h"

namespace torchsmash::benchmarks {
namespace {

namespace fs = std::filesystem;

/// Random bf16 weights, whose magnitudes tie by the million. The table alone takes 1.2 GB.
void write_checkpoint(const fs::path& path) {
  Safetensors file;
  file.tensors["table.weight"] = placeholder({256'000, 2304}, at::kBFloat16);
  for (int i = 0; i < 92; ++i) {
    file.tensors[fmt::format("layers.{}.weight", i)] = placeholder({9216, 2304}, at::kBFloat16);
  }
  file.write(path, [&](const std::string& name, const Emit& emit) {
    for (int64_t row = 0; row < file.tensors.at(name).size(0); row += 1024)
      emit(at::randn({1024, 2304}));
  });
}

void measure(const std::string& title, const fs::path& output, const std::function<void()>& work) {
  double peak = 0;
  const double seconds = seconds_of([&] { peak = peak_of(work); });
  std::cout << fmt::format("| {} | {:.2f} | {:.0f} | {:.0f} |\n", title,
                           static_cast<double>(fs::file_size(output)) / 1e9, seconds, peak)
            << std::flush;
}

void run() {
  const fs::path folder = fs::temp_directory_path() / fmt::format("torchsmash-{}", ::getpid());
  std::cout << "\n| Step | File, GB | Seconds | Peak memory, MB |\n|---|---|---|---|\n";
  measure("write the checkpoint", folder / "in", [&] { write_checkpoint(folder / "in"); });
  for (const char* format : {"q8_0", "q4_0"}) {
    measure(fmt::format("prune to 60%, then {}", format), folder / "out", [&] {
      SmashConfig config;
      config.add(Magnitude{.sparsity = 0.6, .scope = Scope::kGlobal})
          .add("rtn", {{"format", format}});
      const double sparsity = smash_checkpoint(folder / "in", folder / "out", config).sparsity;
      if (std::abs(sparsity - 0.6) > 1e-9) fail("the sparsity is {}", sparsity);
    });
  }
  measure("export the last to float", folder / "float",
          [&] { export_float(folder / "out", folder / "float"); });
  fs::remove_all(folder);
}

}  // namespace
}  // namespace torchsmash::benchmarks

int main() try { torchsmash::benchmarks::run(); } catch (const torchsmash::Error& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
