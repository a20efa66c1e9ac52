// Downloads that fail, resume, wait or meet an unusual disk.
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <future>
#include <stdexcept>
#include <utility>

#include "tests/hub/mock_hub.h"

namespace {

bool refuses_links = false;

}  // namespace

// It takes the place of the C library's, to act as a file system without links.
extern "C" int symlink(const char* from, const char* to) noexcept {
  if (!refuses_links) return ::symlinkat(from, AT_FDCWD, to);
  errno = EPERM;
  return -1;
}

namespace torchsmash::hub {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::write_file;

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

TEST_F(RepositoryTest, NeedsNoSymbolicLinks) {
  refuses_links = true;
  EXPECT_EQ(fetch(kWeights), weights);
  EXPECT_FALSE(fs::is_symlink(snapshot / kWeights));
  EXPECT_EQ(fetch(kWeights), weights);
  EXPECT_THAT(download_ranges(), ElementsAre(""));
  refuses_links = false;
}

}  // namespace
}  // namespace torchsmash::hub
