// Usage: demo OUTPUT [MODEL]
// Compresses a pretrained language model to 4 bits, saves it, reloads it, and compares the two.
#include <fmt/format.h>
#include <malloc.h>
#include <unistd.h>

#include <fstream>
#include <iostream>

#include "torchsmash/hub.h"

namespace {

namespace hub = torchsmash::hub;

constexpr const char* kPrompt = "The three most important things to know about the ocean are";

void show_progress(const torchsmash::Progress& progress) {
  if (progress.total == 0 || ::isatty(STDERR_FILENO) == 0) return;
  const int64_t percent = 100 * progress.done / progress.total;
  std::cerr << "\r\033[K";
  if (percent == 100) return;
  std::cerr << fmt::format("{} [{:<25}] {}%", progress.stage, std::string(percent / 4, '='),
                           percent);
}

double resident_megabytes() {
  ::malloc_trim(0);
  double mapped_pages = 0;
  double resident_pages = 0;
  double file_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages >> file_pages;
  return (resident_pages - file_pages) * static_cast<double>(::sysconf(_SC_PAGESIZE)) / 1e6;
}

/// A model, and by how much loading it grew this process.
struct Loaded {
  explicit Loaded(const std::string& source)
      : megabytes(-resident_megabytes()),
        model(hub::load_language_model(source, {.progress = show_progress})) {
    megabytes += resident_megabytes();
  }

  double megabytes;
  hub::LanguageModel model;
};

Loaded load_default_model() {
  try {
    return Loaded("HuggingFaceTB/SmolLM2-135M-Instruct");
  } catch (const torchsmash::Error& error) {
    std::cerr << error.what() << "\nTrying GPT-2 instead.\n";
    return Loaded("openai-community/gpt2");
  }
}

void run(const std::string& output, const Loaded& before) {
  std::cout << "Compressing " << before.model.name() << " to 4 bits into " << output << '\n';
  {
    // A second copy, in the checkpoint's own type, leaves the first to compare with.
    const auto model = hub::load_language_model(before.model.name(), {.dtype = std::nullopt});
    torchsmash::SmashConfig config;
    config.add("hadamard").add("gptq:codebook=trellis,bits=4,head_bits=5,loss_aware=true");
    // The model writes its own calibration text, which is not the text that it is scored on.
    config.add_data(
        hub::sample_text(before.model, {.sequences = 24, .seed = 1, .progress = show_progress}));
    torchsmash::smash(model, config, show_progress).save(output);
  }
  const Loaded after(output);

  std::cout << "Scoring both on text sampled from the original\n" << std::flush;
  const auto text = hub::sample_text(before.model, {.progress = show_progress});
  torchsmash::EvaluationAgent agent(torchsmash::Task({"kl_divergence", "disk_memory"}, text),
                                    show_progress);
  const torchsmash::Evaluation original = agent.evaluate(before.model);
  const torchsmash::Evaluation compressed = agent.evaluate(after.model);

  // The two take turns, so that a busy moment on the machine hits both.
  constexpr int kRounds = 5;
  std::array<hub::Generation, 2> samples;
  std::array<std::array<double, kRounds>, 2> speeds = {};
  for (int round = 0; round < kRounds; ++round) {
    for (const int side : {0, 1}) {
      samples.at(side) = hub::generate((side == 0 ? before : after).model, kPrompt,
                                       {.max_tokens = 48, .stop_at_end_token = false});
      speeds.at(side).at(round) = samples.at(side).tokens_per_second;
    }
  }
  for (auto& rounds : speeds) std::ranges::sort(rounds);

  const auto row = [](const char* name, double a, double b, double gain) {
    std::cout << fmt::format("{:<24}{:>10.1f}{:>10.1f}{:>8.1f}x\n", name, a, b, gain);
  };
  const double file_before = original["disk_memory"].value;
  const double file_after = compressed["disk_memory"].value;
  const double speed_before = speeds[0][kRounds / 2];
  const double speed_after = speeds[1][kRounds / 2];
  std::cout << fmt::format("\n{:<24}{:>10}{:>10}{:>9}\n", "", "before", "after", "gain");
  row("File size, MB", file_before, file_after, file_before / file_after);
  row("Resident memory, MB", before.megabytes, after.megabytes, before.megabytes / after.megabytes);
  row("Decoding, tokens/s", speed_before, speed_after, speed_after / speed_before);
  std::cout << fmt::format("{:<24}{:>10}{:>10.3f}\n", "KL divergence, nats", 0,
                           compressed["kl_divergence"].value);
  std::cout << "\nThe original runs in float32.\n\nBefore: " << kPrompt << samples[0].text
            << "\n\nAfter: " << kPrompt << samples[1].text << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  run(argc > 1 ? argv[1] : "demo.safetensors", argc > 2 ? Loaded(argv[2]) : load_default_model());
} catch (const torchsmash::Error& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
