#include "torchsmash/hub/download/remote_repository.h"

#include <charconv>
#include <chrono>
#include <system_error>
#include <thread>
#include <utility>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/download/download_cache.h"
#include "torchsmash/hub/download/environment.h"
#include "torchsmash/hub/download/http.h"
#include "torchsmash/hub/tokenizer/tokenizer_file.h"

namespace torchsmash::hub {
namespace fs = std::filesystem;
namespace {

// Enough to ride out a dropped connection. After a longer outage, the next run resumes.
constexpr int kAttempts = 4;
constexpr std::chrono::milliseconds kPause(100);

constexpr std::chrono::minutes kLongestPause(5);  // The period of the hub's rate limits.

/// Returns why the hub gave no definite answer to a request, or an empty string if it gave one.
std::string outage(const HttpResponse& response) {
  if (!response.failure.empty()) return response.failure;
  const bool busy = response.status == 408 || response.status == 429 || response.status >= 500;
  return busy ? fmt::format("HTTP status {}", response.status) : "";
}

/// What the hub says about one file.
struct Lookup {
  enum class Result { kFound, kMissing, kGated, kUnreachable };

  Result result = Result::kUnreachable;
  std::string problem;  ///< Why the hub is unreachable.
  std::string commit;   ///< A mirror can leave it out for a missing file.
  std::string etag;
  int64_t size = -1;  ///< It stays -1 if the hub does not report the size.
  bool was_answered = false;
  std::chrono::seconds retry_after = {};
};

/// Fills in what earlier redirects have not said. A large file's own etag and size come in the
/// `x-linked` headers of the redirect to its storage.
void read_headers(const HttpResponse& response, Lookup& lookup) {
  const auto describing = [&](const std::string& linked, const std::string& plain) {
    if (response.headers.contains(linked)) return response.header(linked);
    return response.status == 200 ? response.header(plain) : "";
  };
  if (lookup.commit.empty()) lookup.commit = response.header("x-repo-commit");
  if (lookup.etag.empty()) {
    lookup.etag = describing("x-linked-etag", "etag");
    if (lookup.etag.starts_with("W/")) lookup.etag.erase(0, 2);
    std::erase(lookup.etag, '"');
  }
  const std::string size = describing("x-linked-size", "content-length");
  std::from_chars(size.data(), size.data() + size.size(), lookup.size);
}

class RemoteRepository final : public Repository {
 public:
  RemoteRepository(ModelId id, ProgressCallback progress)
      : id_(std::move(id)),
        progress_(std::move(progress)),
        environment_(read_environment()),
        cache_(environment_.cache, id_.repository),
        http_(environment_) {
    if (is_commit(id_.revision)) commit_ = id_.revision;
  }

  std::optional<fs::path> find(const std::string& name) override {
    const std::optional<Lookup> wanted = locate(name);
    return wanted ? fetch(name, *wanted) : cache_.find(*commit_, name);
  }

  bool contains(const std::string& name) override {
    return locate(name) || cache_.find(*commit_, name);
  }

  std::set<std::string> list(const std::string& folder) override {
    locate("config.json");
    std::set<std::string> names = files_in(cache_.snapshot(*commit_), folder);
    if (environment_.offline || unreachable_) return names;
    const std::string address = fmt::format("{}/api/models/{}/tree/{}/{}", environment_.endpoint,
                                            id_.repository, *commit_, escape_url(folder));
    std::string text;
    HttpResponse response;
    for (int attempt = 0; attempt == 0 || !outage(response).empty(); ++attempt) {
      if (attempt == kAttempts)
        throw Outage(
            fmt::format("cannot list '{}' of '{}': {}", folder, id_.repository, outage(response)));
      pause_before(attempt, response.retry_after);
      text.clear();
      response = http_.get(address, 0,
                           [&](const HttpResponse&, std::string_view bytes) { text += bytes; });
    }
    if (response.status != 200) return names;  // There is no such folder, or a mirror lists none.
    for (const nlohmann::json& entry : parse_json(text, "the hub's list of files")) {
      if (member(entry, "type") == "file" && member(entry, "path").is_string())
        names.insert(entry.at("path").get<std::string>());
    }
    return names;
  }

 private:
  /// Resolves the commit. Describes the file if it exists but is not in the snapshot yet.
  std::optional<Lookup> locate(const std::string& name) {
    if (!stays_inside(name)) fail("{:?} is not a file name inside '{}'", name, id_.repository);
    // A commit never changes, so its files need no check.
    if (commit_ && cache_.find(*commit_, name)) return std::nullopt;
    const auto cached_commit = commit_ ? commit_ : cache_.commit_of(id_.revision);
    const bool cached = cached_commit && (cache_.find(*cached_commit, name) ||
                                          cache_.is_missing(*cached_commit, name));
    if (environment_.offline && !cached) {
      throw NotCached(
          fmt::format("'{}' of '{}' is not in the cache at '{}', and TRANSFORMERS_OFFLINE or "
                      "HF_HUB_OFFLINE is set",
                      name, id_.repository, environment_.cache.string()));
    }
    if (!environment_.offline && !(cached && unreachable_)) {
      const Lookup lookup = look_up(name, cached ? 1 : kAttempts);
      const bool is_gated = lookup.result == Lookup::Result::kGated;
      unreachable_ = is_gated || lookup.result == Lookup::Result::kUnreachable;
      if (!unreachable_) return accept(name, lookup);
      if (!cached) give_up(name, lookup);
    }
    commit_ = cached_commit;
    return std::nullopt;
  }

  [[noreturn]] void give_up(const std::string& name, const Lookup& lookup) const {
    if (lookup.result == Lookup::Result::kGated) {
      const std::string advice = fmt::format(
          "'{0}' is gated: accept its terms at {1}/{0} and set HF_TOKEN to that account's token",
          id_.repository, http_.origin());
      if (commit_ && cache_.find(*commit_, "config.json")) throw NotCached(advice);
      fail("{}", advice);
    }
    const std::string message =
        fmt::format("cannot get '{}' of '{}' from {}, and it is not in the cache: {}", name,
                    id_.repository, http_.origin(), lookup.problem);
    if (lookup.was_answered || repository_exists_) throw Outage(message);
    throw NotCached(message);
  }

  /// The caller can cancel a long wait.
  void pause_before(int attempt, std::chrono::seconds asked) const {
    std::this_thread::sleep_for(kPause * attempt * attempt);
    const int64_t seconds = std::min<std::chrono::seconds>(asked, kLongestPause).count();
    for (int64_t done = 1; done <= seconds; ++done) {
      std::this_thread::sleep_for(std::chrono::seconds(1));
      report({"Waiting for the hub", done, seconds});
    }
  }

  std::string url(const std::string& name) const {
    return fmt::format("{}/{}/resolve/{}/{}", environment_.endpoint, id_.repository,
                       escape_url(commit_.value_or(id_.revision)), escape_url(name, "/"));
  }

  /// Unless the hub is unreachable, the result has a commit.
  Lookup look_up(const std::string& name, int attempts) {
    Lookup lookup = ask(name, attempts);
    if (lookup.result != Lookup::Result::kMissing || !lookup.commit.empty()) return lookup;
    if (commit_ && repository_exists_) {
      lookup.commit = *commit_;
      return lookup;
    }
    // A mirror gives the same bare 404 for a missing file and for a missing repository. Files that
    // nearly every repository has tell the two apart.
    for (const char* common : {"config.json", "model.safetensors", ".gitattributes"}) {
      if (name == common) continue;
      Lookup other = ask(common, attempts);
      if (other.result >= Lookup::Result::kGated) return other;
      if (other.commit.empty()) continue;
      lookup.commit = other.commit;
      return lookup;
    }
    refuse_as_unknown(404);
  }

  Lookup ask(const std::string& name, int attempts) {
    Lookup lookup;
    for (int attempt = 0; attempt < attempts; ++attempt) {
      pause_before(attempt, lookup.retry_after);
      lookup = ask_once(name);
      if (lookup.result != Lookup::Result::kUnreachable) break;
    }
    return lookup;
  }

  Lookup ask_once(const std::string& name) {
    Lookup lookup;
    HttpResponse response = http_.head(url(name));
    read_headers(response, lookup);
    for (int hop = 0; !response.redirect.empty() && lookup.size < 0; ++hop) {
      if (hop == HttpClient::kMaxRedirects) {
        lookup.problem = "too many redirects";
        return lookup;
      }
      response = http_.head(response.redirect);
      read_headers(response, lookup);
    }
    lookup.problem = outage(response);
    lookup.was_answered = response.failure.empty();
    lookup.retry_after = response.retry_after;
    if (!lookup.problem.empty()) return lookup;

    const std::string code = response.header("x-error-code");
    if (code == "GatedRepo") return {.result = Lookup::Result::kGated};
    const bool missing = response.status == 404 && (code.empty() || code == "EntryNotFound");
    if (!missing && response.status >= 400) refuse(name, response);
    // The commit and the etag become file names.
    if (missing && (lookup.commit.empty() || is_commit(lookup.commit))) {
      lookup.result = Lookup::Result::kMissing;
    } else if (is_commit(lookup.commit) && is_plain_name(lookup.etag)) {
      lookup.result = Lookup::Result::kFound;
    } else {
      lookup.problem = "the answer lacks a valid commit or etag, so it is not from a hub";
    }
    return lookup;
  }

  [[noreturn]] void refuse(const std::string& name, const HttpResponse& response) const {
    const std::string code = response.header("x-error-code");
    if (code == "RevisionNotFound") fail("'{}' has no revision '{}'", id_.repository, id_.revision);
    if (response.header("x-error-message").starts_with("Invalid credentials")) {
      fail("{} does not accept the access token; check HF_TOKEN or the token file", http_.origin());
    }
    const bool denied = response.status == 401 || response.status == 403 || response.status == 404;
    if (denied && !repository_exists_) refuse_as_unknown(response.status);
    fail("{} refuses '{}' of '{}' with HTTP status {}", http_.origin(), name, id_.repository,
         response.status);
  }

  /// The hub does not tell a private repository from one that does not exist.
  [[noreturn]] void refuse_as_unknown(int status) const {
    fail("'{}{}' is neither a folder nor a model at {} (HTTP status {}); if it is private, {}",
         id_.repository, id_.revision == "main" ? "" : "@" + id_.revision, http_.origin(), status,
         environment_.token.empty() ? "set HF_TOKEN" : "the token has no access to it");
  }

  std::optional<Lookup> accept(const std::string& name, const Lookup& lookup) {
    if (commit_ && lookup.commit != *commit_) {
      fail_system("{} was asked for commit {} of '{}' but answered with {}", http_.origin(),
                  *commit_, id_.repository, lookup.commit);
    }
    commit_ = lookup.commit;
    repository_exists_ = true;
    cache_.note_commit(id_.revision, *commit_);
    if (lookup.result == Lookup::Result::kMissing) {
      cache_.note_missing(*commit_, name);
      return std::nullopt;
    }
    if (cache_.find(*commit_, name)) return std::nullopt;
    return lookup;
  }

  fs::path fetch(const std::string& name, const Lookup& lookup) {
    const std::string stage = "Downloading " + name;
    AppendFile lock(cache_.lock(lookup.etag));
    lock.lock(stage, progress_);
    std::error_code absent;
    if (!fs::exists(cache_.blob(lookup.etag), absent)) download(name, lookup, stage);
    return cache_.link(*commit_, name, lookup.etag);
  }

  /// The outcome of one request for the rest of a file.
  struct Transfer {
    std::string problem;  ///< Empty if the file is whole.
    std::chrono::seconds retry_after = {};
  };

  void download(const std::string& name, const Lookup& lookup, std::string_view stage) {
    const fs::path blob = cache_.blob(lookup.etag);
    // Python's partial files may have holes, as it writes their parts in any order.
    const fs::path partial = blob.string() + ".torchsmash-incomplete";
    AppendFile file(partial);
    if (file.size() > lookup.size) file.clear();
    for (bool is_resumed = file.size() > 0;; is_resumed = false) {
      complete(name, lookup.size, stage, file);
      if (has_hash(partial, lookup.etag)) break;
      file.clear();
      if (!is_resumed)
        fail_system("the download of '{}' of '{}' is damaged: its SHA-256 is not its ETag", name,
                    id_.repository);
    }
    file.move_to(blob);
    report({stage, file.size(), file.size()});
  }

  /// A request that brought new bytes is not counted as a failure.
  void complete(const std::string& name, int64_t size, std::string_view stage, AppendFile& file) {
    int64_t furthest = file.size();
    for (int failures = 0; file.size() != size;) {
      const Transfer transfer = download_rest(name, size, stage, file);
      if (transfer.problem.empty() || file.size() == size) return;
      failures = file.size() > furthest ? 0 : failures + 1;
      furthest = std::max(furthest, file.size());
      if (failures == kAttempts) {
        fail_system("the download of '{}' of '{}' stopped at {} of {} bytes: {}", name,
                    id_.repository, file.size(), size < 0 ? "its" : std::to_string(size),
                    transfer.problem);
      }
      pause_before(failures, transfer.retry_after);
    }
  }

  Transfer download_rest(const std::string& name, int64_t size, std::string_view stage,
                         AppendFile& file) {
    const int64_t offset = file.size();
    const auto discard = [&](std::string_view why) {
      file.clear();
      fail_system("the download of '{}' of '{}' is damaged: {}", name, id_.repository, why);
    };
    bool started = false;
    const auto receive = [&](const HttpResponse& response, std::string_view bytes) {
      if (!bytes.empty() && !std::exchange(started, true)) {
        if (response.status != 206) {
          file.clear();  // The server ignores ranges, and starts again.
        } else if (!response.resumes_at(offset)) {
          discard("the server sent another range than it was asked for");
        }
      }
      if (size >= 0 && std::ssize(bytes) > size - file.size()) {
        discard(fmt::format("the server sent more than the {} bytes that it announced", size));
      }
      file.append(bytes);
      if (file.size() != size)
        report({stage, size < 0 ? 0 : file.size(), std::max<int64_t>(size, 0)});
    };
    const HttpResponse response = http_.get(url(name), offset, receive);
    if (std::string problem = outage(response); !problem.empty())
      return {problem, response.retry_after};
    // Status 416 means that the file has no such offset, so the partial file is unreliable.
    if (response.status == 416) file.clear();
    if (response.status >= 300) return {fmt::format("HTTP status {}", response.status)};
    return {size < 0 ? "" : "the server sent fewer bytes than it announced"};
  }

  void report(const Progress& progress) const {
    if (progress_) progress_(progress);
  }

  ModelId id_;
  ProgressCallback progress_;
  Environment environment_;
  DownloadCache cache_;
  HttpClient http_;
  std::optional<std::string> commit_;
  bool repository_exists_ = false;
  bool unreachable_ = false;  ///< Once set, cached files skip the request and its timeout.
};

}  // namespace

std::unique_ptr<Repository> open_remote_repository(ModelId id, ProgressCallback progress) {
  return std::make_unique<RemoteRepository>(std::move(id), std::move(progress));
}

}  // namespace torchsmash::hub
