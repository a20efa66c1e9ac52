#include "torchsmash/hub/repository.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <future>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "tests/hub/mock_server.h"
#include "tests/support/expect.h"
#include "torchsmash/hub/environment.h"
#include "torchsmash/hub/remote_repository.h"
#include "torchsmash/io/files.h"

namespace torchsmash::hub {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using testing::error_of;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::MockServer;
using ::testing::Not;
using testing::Request;
using testing::Response;
using testing::write_file;

const std::string kCommit(40, 'a');
const std::string kNewCommit(40, 'b');
const std::string kWeights = "model.safetensors";
const std::string kIndex = "model.safetensors.index.json";
constexpr const char* kTwoShards = R"({"weight_map": {"c": "2.st", "a": "1.st", "b": "1.st"}})";

/// Bytes without a period, so that a piece at the wrong offset shows.
std::string counting_text() {
  std::string text;
  for (int i = 0; text.size() < 100'000; ++i) text += std::to_string(i);
  return text.substr(0, 100'000);
}

std::string etag_of(const std::string& bytes) {
  return fmt::format("{:x}", std::hash<std::string>()(bytes));
}

Response serve_range(const Request& request, const std::string& bytes) {
  if (request.range.empty()) return {.body = bytes};
  const size_t from = std::stoul(request.range.substr(std::size("bytes")));
  const auto range = fmt::format("bytes {}-{}/{}", from, bytes.size() - 1, bytes.size());
  return {.status = 206, .headers = {{"Content-Range", range}}, .body = bytes.substr(from)};
}

/// A hub with the one model `owner/name`, in an environment of the test's own.
class RepositoryTest : public ::testing::Test {
 protected:
  void SetUp() override {
    for (const char* name :
         {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "HF_TOKEN", "HF_TOKEN_PATH",
          "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE",
          "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT", "SSL_CERT_FILE", "CURL_CA_BUNDLE",
          "REQUESTS_CA_BUNDLE"}) {
      set(name, "");
    }
    set("no_proxy", "*");
    set("HF_HOME", home.path());
    set("HF_ENDPOINT", server.url());
  }

  void TearDown() override {
    for (const auto& [name, value] : saved_) {
      value ? ::setenv(name.c_str(), value->c_str(), 1) : ::unsetenv(name.c_str());
    }
  }

  void set(const char* name, const std::string& value) {
    const char* old = std::getenv(name);
    saved_.try_emplace(name, old != nullptr ? std::optional<std::string>(old) : std::nullopt);
    ::setenv(name, value.c_str(), 1);
  }

  Response answer(const Request& request) const {
    const std::string prefix = "/owner/name/resolve/";
    if (!request.path.starts_with(prefix)) {
      return {.status = 401, .headers = {{"X-Error-Code", "RepoNotFound"}}};
    }
    const size_t slash = request.path.find('/', prefix.size());
    const std::string revision = request.path.substr(prefix.size(), slash - prefix.size());
    const std::string commit = branches.contains(revision) ? branches.at(revision) : revision;
    if (commit != kCommit && commit != kNewCommit) {
      return {.status = 404, .headers = {{"X-Error-Code", "RevisionNotFound"}}};
    }
    const auto file = files.find(request.path.substr(slash + 1));
    if (file == files.end()) {
      return {.status = 404,
              .headers = {{"X-Error-Code", "EntryNotFound"}, {"X-Repo-Commit", commit}}};
    }
    Response response = serve_range(request, file->second);
    response.headers["X-Repo-Commit"] = commit;
    response.headers["ETag"] = fmt::format("W/\"{}\"", etag_of(file->second));
    return response;
  }

  void tamper_with_downloads(const std::function<void(Response&)>& change) {
    tamper = [change](const Request& request, Response& response) {
      if (request.method == "GET") change(response);
    };
  }

  /// The Range header of each download since the last call.
  std::vector<std::string> download_ranges() {
    std::vector<std::string> ranges;
    for (const Request& request : server.take_requests()) {
      if (request.method == "GET") ranges.push_back(request.range);
    }
    return ranges;
  }

  static std::optional<fs::path> find(const std::string& name,
                                      const std::string& source = "owner/name") {
    return open_repository(source, {})->find(name);
  }
  static std::string fetch(const std::string& name) { return read_file(find(name).value()); }
  static std::vector<fs::path> weights_of(const std::string& source) {
    return weight_files(*open_repository(source, {}), source);
  }

  static std::string refusal(Error::Kind kind, const std::string& source = "owner/name") {
    return error_of([&] {
      try {
        find(kWeights, source);
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), kind) << error.what();
        throw;
      }
    });
  }

  const std::string weights = counting_text();
  testing::TemporaryFolder home;
  const fs::path cache = home / "hub/models--owner--name";
  const fs::path snapshot = cache / "snapshots" / kCommit;
  const fs::path blob = cache / "blobs" / etag_of(weights);
  const fs::path partial = blob.string() + ".torchsmash-incomplete";
  std::map<std::string, std::string> files = {{"config.json", "{}"}, {kWeights, weights}};
  std::map<std::string, std::string> branches = {{"main", kCommit}};
  std::function<void(const Request&, Response&)> tamper;
  MockServer server{[this](const Request& request) {
    Response response = answer(request);
    if (tamper) tamper(request, response);
    return response;
  }};

 private:
  std::map<std::string, std::optional<std::string>> saved_;
};

TEST_F(RepositoryTest, ReadsALocalFolder) {
  write_file(home / "local/config.json", "{}");
  EXPECT_EQ(find("config.json", home / "local"), home / "local/config.json");
  EXPECT_EQ(find("other.json", home / "local"), std::nullopt);
  EXPECT_THAT(error_of([&] { find("../token", home / "local"); }), HasSubstr("not a file name"));
  EXPECT_THAT(refusal(Error::Kind::kBadInput, home / "local/config.json"), HasSubstr("is a file"));
}

TEST_F(RepositoryTest, DoesNotAskTheHubForAMissingPath) {
  for (const char* source :
       {"", "./absent", "../absent", "/absent", "~/absent", "a.safetensors", "a/b.pt", "a/b/c",
        "absent/", "a--b", "a b", "owner/name@", "owner/name@../up", "owner/name@/root"}) {
    EXPECT_THAT(refusal(Error::Kind::kBadInput, source), HasSubstr("no such file or folder"));
  }
  EXPECT_THAT(error_of([] { find("../refs/main"); }), HasSubstr("not a file name"));
  EXPECT_THAT(server.take_requests(), IsEmpty());
}

TEST_F(RepositoryTest, WritesTheStandardCacheLayout) {
  files["sub/empty"] = "";
  EXPECT_EQ(find(kWeights), snapshot / kWeights);
  EXPECT_EQ(fetch("sub/empty"), "");
  EXPECT_EQ(find("absent"), std::nullopt);

  EXPECT_EQ(read_file(blob), weights);
  EXPECT_EQ(read_file(cache / "refs/main"), kCommit);
  EXPECT_EQ(fs::read_symlink(snapshot / kWeights), "../../blobs/" + etag_of(weights));
  EXPECT_EQ(fs::read_symlink(snapshot / "sub/empty"), "../../../blobs/" + etag_of(""));
  EXPECT_TRUE(fs::exists(cache / ".no_exist" / kCommit / "absent"));
  EXPECT_FALSE(fs::exists(partial));
}

TEST_F(RepositoryTest, DownloadsABlobOnceAndAgainIfItIsDeleted) {
  find(kWeights);
  find(kWeights);
  branches["main"] = kNewCommit;
  EXPECT_EQ(find(kWeights), cache / "snapshots" / kNewCommit / kWeights);
  EXPECT_EQ(download_ranges().size(), 1);
  fs::remove(blob);
  EXPECT_EQ(fetch(kWeights), weights);
}

TEST_F(RepositoryTest, KeepsToOneCommitWhileTheBranchMoves) {
  const auto repository = open_repository("owner/name", {});
  repository->find("config.json");
  branches["main"] = kNewCommit;
  EXPECT_EQ(repository->find(kWeights), snapshot / kWeights);
}

TEST_F(RepositoryTest, OpensARevision) {
  branches["refs%2Fpr%2F1"] = kNewCommit;
  const auto path = find("config.json", "owner/name@refs/pr/1");
  EXPECT_EQ(read_file(cache / "refs/refs/pr/1"), kNewCommit);
  server.take_requests();
  EXPECT_EQ(find("config.json", "owner/name@" + kNewCommit), path);
  EXPECT_THAT(server.take_requests(), IsEmpty());
}

TEST_F(RepositoryTest, KeepsTheTokenFromOtherOrigins) {
  set("HF_TOKEN", "secret");
  MockServer storage([&](const Request& request) { return serve_range(request, weights); });
  for (const bool announces_size : {true, false}) {
    fs::remove_all(cache);
    tamper = [&](const Request&, Response& response) {
      response = {.status = 302,
                  .headers = {{"Location", storage.url() + "/signed"},
                              {"X-Repo-Commit", kCommit},
                              {"ETag", "of-the-redirect"},
                              {"X-Linked-Etag", etag_of(weights)}}};
      if (announces_size) response.headers["X-Linked-Size"] = std::to_string(weights.size());
    };
    find(kWeights);
    EXPECT_EQ(read_file(blob), weights);
    EXPECT_THAT(server.take_requests(), Each(Field(&Request::authorization, "Bearer secret")));
    EXPECT_THAT(storage.take_requests(),
                AllOf(Not(IsEmpty()), Each(Field(&Request::authorization, ""))));
  }
}

TEST_F(RepositoryTest, FollowsARenameWithTheToken) {
  write_file(home / "token", "stored\n");
  tamper = [](const Request& request, Response& response) {
    if (!request.path.starts_with("/old/")) return;
    response = {.status = 307, .headers = {{"Location", "/owner/name" + request.path.substr(4)}}};
  };
  EXPECT_EQ(read_file(find(kWeights, "old").value()), weights);
  EXPECT_THAT(server.take_requests(), Each(Field(&Request::authorization, "Bearer stored")));
}

TEST_F(RepositoryTest, RefusesEndlessAndLocalRedirects) {
  tamper = [](const Request& request, Response& response) {
    response = {.status = 302, .headers = {{"Location", request.path}}};
  };
  EXPECT_THAT(refusal(Error::Kind::kSystem), HasSubstr("too many redirects"));
  write_file(home / "private", weights);
  tamper_with_downloads([&](Response& response) {
    response = {.status = 302, .headers = {{"Location", "file://" + (home / "private").string()}}};
  });
  EXPECT_THAT(refusal(Error::Kind::kSystem), HasSubstr("other than HTTP or HTTPS"));
}

TEST_F(RepositoryTest, ResumesAfterDroppedConnections) {
  tamper_with_downloads([](Response& response) { response.drop_after = 40'000; });
  EXPECT_EQ(fetch(kWeights), weights);
  EXPECT_THAT(download_ranges(), ElementsAre("", "bytes=40000-", "bytes=80000-"));
}

TEST_F(RepositoryTest, GivesUpAndResumesInALaterRun) {
  tamper_with_downloads(
      [left = 4](Response& response) mutable { response.drop_after = left-- > 0 ? 10 : 0; });
  EXPECT_THAT(refusal(Error::Kind::kSystem), HasSubstr("stopped at 40 of 100000 bytes"));
  EXPECT_FALSE(fs::exists(blob));
  server.take_requests();
  tamper = {};
  EXPECT_EQ(fetch(kWeights), weights);
  EXPECT_THAT(download_ranges(), ElementsAre("bytes=40-"));
}

TEST_F(RepositoryTest, ResumesAfterAFullDisk) {
  rlimit usual = {};
  ASSERT_EQ(::getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit small = {30'000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &small), 0);
  const std::string message = refusal(Error::Kind::kSystem);
  ::setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_THAT(message, HasSubstr("cannot write"));
  EXPECT_FALSE(fs::exists(blob));
  EXPECT_EQ(fetch(kWeights), weights);
  EXPECT_THAT(download_ranges(), ElementsAre("", "bytes=30000-"));
}

TEST_F(RepositoryTest, ResumesAfterAStall) {
  set("HF_HUB_DOWNLOAD_TIMEOUT", "1");
  tamper_with_downloads([first = true](Response& response) mutable {
    if (!std::exchange(first, false)) return;
    response.drop_after = 0;
    response.stalls = true;
  });
  EXPECT_EQ(fetch(kWeights), weights);
}

TEST_F(RepositoryTest, StartsAgainWhenTheServerIgnoresTheRange) {
  write_file(partial, weights.substr(0, 500));
  tamper_with_downloads([&](Response& response) { response = {.body = weights}; });
  EXPECT_EQ(fetch(kWeights), weights);
}

TEST_F(RepositoryTest, DiscardsAPartialFileThatIsTooLong) {
  write_file(partial, weights + "more");
  EXPECT_EQ(fetch(kWeights), weights);
}

TEST_F(RepositoryTest, RefusesTheWrongBytes) {
  write_file(partial, weights.substr(0, 500));
  tamper_with_downloads([](Response& response) { response.headers["Content-Range"] = "bytes 5-"; });
  EXPECT_THAT(refusal(Error::Kind::kSystem), HasSubstr("another range"));
  tamper_with_downloads([](Response& response) { response.body += "more"; });
  EXPECT_THAT(refusal(Error::Kind::kSystem), HasSubstr("more than the 100000 bytes"));
  tamper_with_downloads([](Response& response) { response = {.body = "short"}; });
  EXPECT_THAT(refusal(Error::Kind::kSystem), HasSubstr("fewer bytes"));
  EXPECT_FALSE(fs::exists(blob));
}

TEST_F(RepositoryTest, DropsThatBringBytesAreNoFailures) {
  tamper_with_downloads([](Response& response) { response.drop_after = 5'000; });
  EXPECT_EQ(fetch(kWeights), weights);
}

TEST_F(RepositoryTest, LeavesPythonsPartialFileAlone) {
  const fs::path theirs = blob.string() + ".incomplete";
  write_file(theirs, std::string(500, '\0'));
  EXPECT_EQ(fetch(kWeights), weights);
  EXPECT_EQ(fs::file_size(theirs), 500);
}

TEST_F(RepositoryTest, ChecksTheHashOfALargeFile) {
  // FIPS 180-2 gives this as the SHA-256 of "abc".
  const std::string hash = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
  tamper = [&](const Request&, Response& response) { response.headers["ETag"] = hash; };
  files[kWeights] = "abd";
  EXPECT_THAT(refusal(Error::Kind::kSystem), HasSubstr("SHA-256"));
  EXPECT_FALSE(fs::exists(blob.parent_path() / hash));
  files[kWeights] = "abc";
  write_file(blob.parent_path() / (hash + ".torchsmash-incomplete"), std::string(2, '\0'));
  EXPECT_EQ(fetch(kWeights), "abc");
}

TEST_F(RepositoryTest, WaitsAsLongAsTheHubAsks) {
  tamper = [first = true](const Request&, Response& response) mutable {
    if (std::exchange(first, false)) response = {.status = 429, .headers = {{"Retry-After", "2"}}};
  };
  int64_t seconds = 0;
  const auto count = [&](const Progress& step) {
    seconds += step.stage == "Waiting for the hub" ? 1 : 0;
  };
  EXPECT_EQ(read_file(open_repository("owner/name", count)->find(kWeights).value()), weights);
  EXPECT_EQ(seconds, 2);
}

TEST_F(RepositoryTest, ABusyHubDoesNotMeanThatAFileIsAbsent) {
  tamper = [](const Request&, Response& response) { response = {.status = 503}; };
  EXPECT_THROW(find("chat_template.jinja"), Outage);
}

TEST_F(RepositoryTest, OpensAGatedModelThatIsCached) {
  fetch(kWeights);
  tamper = [](const Request&, Response& response) {
    response = {.status = 401, .headers = {{"X-Error-Code", "GatedRepo"}}};
  };
  EXPECT_EQ(fetch(kWeights), weights);
  EXPECT_THAT(error_of([] { find("other.json"); }), HasSubstr("is gated"));
}

TEST_F(RepositoryTest, NeedsNoLengthAheadOfTheDownload) {
  tamper = [](const Request& request, Response& response) {
    response.tells_length = request.method == "GET";
  };
  EXPECT_EQ(fetch(kWeights), weights);
}

TEST_F(RepositoryTest, FollowsTransformersOffline) {
  set("TRANSFORMERS_OFFLINE", "1");
  EXPECT_THAT(refusal(Error::Kind::kSystem), HasSubstr("TRANSFORMERS_OFFLINE"));
  EXPECT_THAT(server.take_requests(), IsEmpty());
}

TEST_F(RepositoryTest, RefusesAnEtagOrCommitThatIsAPath) {
  for (const char* header : {"ETag", "X-Repo-Commit"}) {
    tamper = [=](const Request&, Response& response) { response.headers[header] = "../../out"; };
    EXPECT_THAT(refusal(Error::Kind::kSystem), HasSubstr("lacks a valid commit or etag"));
  }
  EXPECT_TRUE(fs::is_empty(home.path()));
}

TEST_F(RepositoryTest, ReportsProgressAndCanBeCancelled) {
  const auto cancel = [](const Progress& progress) {
    if (progress.done > 0) throw std::domain_error("cancelled");
  };
  EXPECT_THROW(open_repository("owner/name", cancel)->find(kWeights), std::domain_error);
  EXPECT_FALSE(fs::exists(blob));

  std::vector<int64_t> done;
  const auto record = [&](const Progress& progress) {
    EXPECT_EQ(progress.stage, "Downloading model.safetensors");
    EXPECT_EQ(progress.total, 100'000);
    done.push_back(progress.done);
  };
  EXPECT_EQ(read_file(open_repository("owner/name", record)->find(kWeights).value()), weights);
  EXPECT_TRUE(std::ranges::is_sorted(done));
  EXPECT_EQ(std::ranges::count(done, 100'000), 1);
}

TEST_F(RepositoryTest, WaitsForAnotherDownloadOfTheSameFile) {
  // The second client starts in the middle of the first download, which goes on once it waits.
  std::promise<void> waiting;
  std::once_flag once;
  const auto announce = [&](const Progress&) {
    std::call_once(once, [&] { waiting.set_value(); });
  };
  std::future<std::optional<fs::path>> second;
  const auto start_second = [&](const Progress& progress) {
    if (second.valid() || progress.done == 0) return;
    second = std::async(std::launch::async,
                        [&] { return open_repository("owner/name", announce)->find(kWeights); });
    waiting.get_future().wait();
  };
  tamper_with_downloads([](Response& response) { response.drop_after = 50'000; });
  const auto first = open_repository("owner/name", start_second)->find(kWeights);
  EXPECT_EQ(second.get(), first);
  EXPECT_EQ(read_file(blob), weights);
  EXPECT_THAT(download_ranges(), ElementsAre("", "bytes=50000-"));
}

TEST_F(RepositoryTest, UsesTheCacheAloneWhenOffline) {
  find("config.json");
  find("absent");
  server.take_requests();
  set("HF_HUB_OFFLINE", "True");
  EXPECT_EQ(fetch("config.json"), "{}");
  EXPECT_EQ(find("absent"), std::nullopt);
  EXPECT_THAT(refusal(Error::Kind::kSystem), HasSubstr("HF_HUB_OFFLINE is set"));
  EXPECT_THAT(server.take_requests(), IsEmpty());
}

TEST_F(RepositoryTest, UsesTheCacheWhenTheHubIsDown) {
  find("config.json");
  tamper = [](const Request&, Response& response) { response = {.status = 503}; };
  EXPECT_EQ(fetch("config.json"), "{}");
  EXPECT_THAT(refusal(Error::Kind::kSystem), HasSubstr("not in the cache: HTTP status 503"));

  const std::string closed = MockServer({}).url();
  set("HF_ENDPOINT", closed);
  EXPECT_EQ(fetch("config.json"), "{}");
  EXPECT_THAT(refusal(Error::Kind::kSystem), HasSubstr("from " + closed));
}

TEST_F(RepositoryTest, NamesWhyTheHubRefuses) {
  constexpr auto kBadInput = Error::Kind::kBadInput;
  EXPECT_THAT(refusal(kBadInput, "owner/other"),
              AllOf(HasSubstr("neither a folder nor a model"), HasSubstr("set HF_TOKEN")));
  EXPECT_THAT(refusal(kBadInput, "owner/name@v2"), HasSubstr("has no revision 'v2'"));
  tamper = [](const Request&, Response& response) {
    response = {.status = 403, .headers = {{"X-Error-Code", "GatedRepo"}}};
  };
  EXPECT_THAT(refusal(kBadInput), HasSubstr("is gated"));
  tamper = [](const Request&, Response& response) {
    response = {.status = 401, .headers = {{"X-Error-Message", "Invalid credentials in header"}}};
  };
  EXPECT_THAT(refusal(kBadInput), HasSubstr("does not accept the access token"));
}

TEST_F(RepositoryTest, TellsAMissingFileFromAMissingModelOnAMirror) {
  tamper = [](const Request&, Response& response) {
    if (response.status >= 400) response = {.status = 404};
  };
  EXPECT_EQ(find("absent"), std::nullopt);
  EXPECT_THAT(refusal(Error::Kind::kBadInput, "owner/other"), HasSubstr("nor a model"));
}

TEST_F(RepositoryTest, ListsTheSingleFileOrEachShardOnce) {
  EXPECT_THAT(weights_of("owner/name"), ElementsAre(snapshot / kWeights));
  fs::remove_all(cache);
  files = {{kIndex, kTwoShards}, {"1.st", "one"}, {"2.st", "two"}};
  EXPECT_THAT(weights_of("owner/name"), ElementsAre(snapshot / "1.st", snapshot / "2.st"));
  fs::remove_all(cache / ".no_exist");
  set("HF_HUB_OFFLINE", "1");
  EXPECT_THAT(weights_of("owner/name"), ElementsAre(snapshot / "1.st", snapshot / "2.st"));
}

TEST_F(RepositoryTest, RefusesABadIndex) {
  const auto refusal_of = [&](std::string_view index) {
    write_file(home / kIndex, index);
    return error_of([&] { weights_of(home.path()); });
  };
  EXPECT_THAT(refusal_of("{"), HasSubstr("not valid JSON"));
  EXPECT_THAT(refusal_of("[]"), HasSubstr("no weight_map"));
  EXPECT_THAT(refusal_of(R"({"weight_map": {"a": 1}})"), HasSubstr("other than a file"));
  EXPECT_THAT(refusal_of(R"({"weight_map": {"a": "../x"}})"), HasSubstr("other than a file"));
  EXPECT_THAT(refusal_of(R"({"weight_map": {"a": "/x"}})"), HasSubstr("other than a file"));
  EXPECT_THAT(refusal_of(kTwoShards), HasSubstr("lacks the shard '1.st'"));
}

TEST_F(RepositoryTest, RefusesPickledWeightsWithoutDownloadingThem) {
  files = {{"pytorch_model.bin", "pickle"}};
  EXPECT_THAT(error_of([] { weights_of("owner/name"); }), HasSubstr("only as pytorch_model.bin"));
  EXPECT_THAT(download_ranges(), IsEmpty());
  files.clear();
  EXPECT_THAT(error_of([] { weights_of("owner/name"); }), HasSubstr("has neither"));
}

TEST_F(RepositoryTest, ChoosesTheCacheFolderAsPythonDoes) {
  set("HF_HOME", "");
  set("HOME", home.path());
  EXPECT_EQ(read_environment().cache, home / ".cache/huggingface/hub");
  set("XDG_CACHE_HOME", "~/xdg");
  EXPECT_EQ(read_environment().cache, home / "xdg/huggingface/hub");
  set("HF_HOME", "~/hf");
  EXPECT_EQ(read_environment().cache, home / "hf/hub");
  set("HUGGINGFACE_HUB_CACHE", "old");
  EXPECT_EQ(read_environment().cache, "old");
  set("HF_HUB_CACHE", "new");
  EXPECT_EQ(read_environment().cache, "new");
}

TEST_F(RepositoryTest, ReadsTheOtherVariables) {
  write_file(home / "elsewhere", "moved");
  set("HF_TOKEN_PATH", home / "elsewhere");
  EXPECT_EQ(read_environment().token, "moved");
  set("REQUESTS_CA_BUNDLE", "bundle.pem");
  EXPECT_EQ(read_environment().ca_bundle, "bundle.pem");

  set("HF_ENDPOINT", server.url() + "/");
  set("HF_HUB_ETAG_TIMEOUT", "1500000000");
  set("HF_HUB_DOWNLOAD_TIMEOUT", "99999999999999999999999");
  EXPECT_EQ(fetch("config.json"), "{}");
  set("HF_HUB_ETAG_TIMEOUT", "soon");
  EXPECT_THAT(error_of(read_environment), HasSubstr("HF_HUB_ETAG_TIMEOUT is \"soon\""));
  set("HF_ENDPOINT", "127.0.0.1");
  EXPECT_THAT(error_of(read_environment), HasSubstr("does not start with https://"));
}

}  // namespace
}  // namespace torchsmash::hub
