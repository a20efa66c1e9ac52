#include "torchsmash/cli/progress_bar.h"

#include <unistd.h>

#include <chrono>
#include <indicators/progress_bar.hpp>
#include <iostream>
#include <memory>

namespace torchsmash::cli {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

class Display {
 public:
  void show(const Progress& progress) {
    if (progress.total == 0) return;
    const Clock::time_point now = Clock::now();
    if (progress.stage != stage_) {
      interrupt();
      stage_ = progress.stage;
      next_draw_ = now + (is_terminal_ ? 200ms : 2s);  // Short work shows nothing.
    }
    const bool is_done = progress.done >= progress.total;
    if (is_done ? drawn_ : now >= next_draw_) {
      draw(100 * progress.done / progress.total);
      next_draw_ = now + (is_terminal_ ? 100ms : 10s);
    }
    if (is_done) interrupt();
  }

  void interrupt() {
    if (bar_ != nullptr && !bar_->is_completed()) std::cerr << '\n';
    bar_.reset();
    stage_.clear();
    drawn_ = false;
  }

 private:
  void draw(int64_t percent) {
    drawn_ = true;
    if (!is_terminal_) {
      std::cerr << stage_ << ": " << percent << "%\n";
      return;
    }
    namespace option = indicators::option;
    if (bar_ == nullptr) {
      bar_ = std::make_unique<indicators::ProgressBar>(
          option::BarWidth{24}, option::PrefixText{stage_.substr(0, 32) + ' '},
          option::ShowPercentage{true}, option::ShowRemainingTime{true}, option::Stream{std::cerr});
    }
    bar_->set_progress(percent);
  }

  bool is_terminal_ = ::isatty(STDERR_FILENO) != 0;
  std::string stage_;
  Clock::time_point next_draw_;
  bool drawn_ = false;
  std::unique_ptr<indicators::ProgressBar> bar_;
};

Display& display() {
  static Display instance;
  return instance;
}

}  // namespace

ProgressCallback make_progress_bar() {
  return [](const Progress& progress) { display().show(progress); };
}

void interrupt_progress_bar() { display().interrupt(); }

}  // namespace torchsmash::cli
