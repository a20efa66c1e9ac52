#include "torchsmash/base/telemetry.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <atomic>
#include <charconv>
#include <chrono>
#include <map>
#include <mutex>
#include <sstream>

#include "torchsmash/base/counted_call.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"

namespace torchsmash {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;
using Counts = std::map<std::string, int64_t>;  // By name and labels.

constexpr std::string_view kCounter = "torchsmash_function_calls_total";

std::string escaped(std::string_view label) {
  std::string text;
  for (const char c : label) {
    if (c == '\\' || c == '"' || c == '\n') text += '\\';
    text += c == '\n' ? 'n' : c;
  }
  return text;
}

Counts read_counts(const fs::path& path) {
  Counts counts;
  std::error_code absent;
  if (!fs::is_regular_file(path, absent)) return counts;
  std::istringstream lines(read_file(path));
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("# ") && line.find(kCounter) != std::string::npos) continue;
    const size_t start = line.rfind(' ') + 1;
    const char* end = line.data() + line.size();
    int64_t count = 0;
    if (!line.starts_with(kCounter) || std::from_chars(&line[start], end, count).ptr != end)
      fail("'{}' holds something other than telemetry; choose another file", path.string());
    counts[line.substr(0, start - 1)] = count;
  }
  return counts;
}

void add_to_file(const fs::path& path, const Counts& added) {
  // A lock serializes the processes that share a file. It is on the folder, since the file itself
  // gets replaced.
  const int folder = ::open(path.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  ::flock(folder, LOCK_EX);
  const auto unlock = c10::make_scope_exit([folder] { ::close(folder); });
  Counts counts = read_counts(path);
  for (const auto& [series, count] : added) counts[series] += count;
  std::string text =
      fmt::format("# HELP {0} Uses of smash, load, save and call.\n# TYPE {0} counter\n", kCounter);
  for (const auto& [series, count] : counts) text += fmt::format("{} {}\n", series, count);
  write_whole_file(path, text);
}

struct Telemetry {
  ~Telemetry() { try_to_flush(); }

  /// Telemetry must not fail the work that it counts. What was not written waits for the next try.
  bool try_to_flush() noexcept try {
    flushed = Clock::now();
    if (!pending.empty()) add_to_file(path, pending);
    pending.clear();
    return true;
  } catch (const std::exception&) {
    return false;
  }

  std::atomic<bool> is_on = false;
  std::mutex mutex;
  fs::path path;
  Counts pending;
  Clock::time_point flushed;
};

Telemetry& telemetry() {
  static Telemetry state;
  return state;
}

}  // namespace

void start_telemetry(const fs::path& path) {
  if (path.empty()) fail("the path for telemetry is empty");
  stop_telemetry();
  Telemetry& state = telemetry();
  const std::scoped_lock lock(state.mutex);
  add_to_file(fs::absolute(path), {});
  state.path = fs::absolute(path);
  state.is_on = true;
}

void stop_telemetry() {
  Telemetry& state = telemetry();
  const std::scoped_lock lock(state.mutex);
  state.is_on = false;
  const Counts pending = std::exchange(state.pending, {});
  if (!pending.empty()) add_to_file(state.path, pending);
}

CountedCall::CountedCall(std::string_view function, const Attachments& attachments)
    : function_(function), is_on_(telemetry().is_on) {
  describe(attachments);
}

void CountedCall::describe(const Attachments& attachments) {
  if (is_on_ && attachments.contains(kConfigAttachment))
    config_ = attachments.at(kConfigAttachment);
}

CountedCall::~CountedCall() {
  if (!is_on_) return;
  Telemetry& state = telemetry();
  const std::scoped_lock lock(state.mutex);
  if (!state.is_on) return;
  ++state.pending[fmt::format(
      R"({}{{function="{}",status="{}",smash_config="{}"}})", kCounter, function_,
      std::uncaught_exceptions() > exceptions_ ? "error" : "success", escaped(config_))];
  if (function_ != "call" || Clock::now() - state.flushed > std::chrono::seconds(1))
    state.try_to_flush();
}

}  // namespace torchsmash
