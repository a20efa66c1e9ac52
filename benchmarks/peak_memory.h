#pragma once

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <functional>

#include "torchsmash/base/fail.h"

namespace torchsmash::benchmarks {

/// Runs `work` in a child process, and returns that process's peak in MB.
inline double peak_of(const std::function<void()>& work) {
  const pid_t child = ::fork();
  if (child == 0) {
    work();
    std::_Exit(0);
  }
  int status = 0;
  rusage usage = {};
  if (child < 0 || ::wait4(child, &status, 0, &usage) != child || status != 0) {
    fail_system("a child process failed");
  }
  return static_cast<double>(usage.ru_maxrss) * 1024 / 1e6;
}

}  // namespace torchsmash::benchmarks
