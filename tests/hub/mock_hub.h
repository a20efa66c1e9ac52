#pragma once

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cstdlib>

#include "tests/hub/mock_server.h"
#include "tests/support/expect.h"
#include "torchsmash/base/files.h"
#include "torchsmash/hub/download/repository.h"

namespace torchsmash::hub {

namespace fs = std::filesystem;
using testing::error_of;
using testing::MockServer;
using testing::Request;
using testing::Response;

inline const std::string kCommit(40, 'a');
inline const std::string kNewCommit(40, 'b');
inline const std::string kWeights = "model.safetensors";

/// Bytes without a period, so that a piece at the wrong offset shows.
inline std::string counting_text() {
  std::string text;
  for (int i = 0; text.size() < 100'000; ++i) text += std::to_string(i);
  return text.substr(0, 100'000);
}

inline std::string etag_of(const std::string& bytes) {
  return fmt::format("{:x}", std::hash<std::string>()(bytes));
}

inline Response serve_range(const Request& request, const std::string& bytes) {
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

}  // namespace torchsmash::hub
