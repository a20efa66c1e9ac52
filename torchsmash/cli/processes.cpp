#include "torchsmash/cli/processes.h"

#include <c10/util/ScopeExit.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"

namespace torchsmash::cli {

Finished run_process(std::vector<std::string> arguments) {
  std::vector<char*> pointers(arguments.size() + 1);
  std::ranges::transform(arguments, pointers.begin(),
                         [](std::string& text) { return text.data(); });
  const int output = ::memfd_create("output", MFD_CLOEXEC);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  const auto clean_up = c10::make_scope_exit([&] {
    ::posix_spawn_file_actions_destroy(&actions);
    ::close(output);
  });
  ::posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  pid_t child = 0;
  int status = 0;
  if (::posix_spawn(&child, pointers[0], &actions, nullptr, pointers.data(), environ) != 0 ||
      ::waitpid(child, &status, 0) != child)
    fail_system("cannot run '{}'", arguments[0]);
  return {status == 0, read_file(fmt::format("/proc/self/fd/{}", output))};
}

}  // namespace torchsmash::cli
