#include <algorithm>
#include <utility>

#include "tests/hub/mock_hub.h"
#include "torchsmash/hub/download/environment.h"
#include "torchsmash/hub/download/remote_repository.h"

namespace torchsmash::hub {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using testing::write_file;

const std::string kIndex = "model.safetensors.index.json";
constexpr const char* kTwoShards = R"({"weight_map": {"c": "2.st", "a": "1.st", "b": "1.st"}})";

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

TEST_F(RepositoryTest, ListsAFolderOfTheHub) {
  const std::string folder = "additional_chat_templates";
  int status = 200;
  tamper = [&](const Request& request, Response& response) {
    if (request.path != "/api/models/owner/name/tree/" + kCommit + '/' + folder) return;
    response = {.status = status,
                .body = R"([{"type": "file", "path": "additional_chat_templates/tools.jinja"},
                            {"type": "directory", "path": "additional_chat_templates/old"}])"};
  };
  const auto list = [&] { return open_repository("owner/name", {})->list(folder); };
  EXPECT_THAT(list(), ElementsAre(folder + "/tools.jinja"));
  status = 404;
  EXPECT_THAT(list(), IsEmpty());
  status = 503;
  EXPECT_THAT(error_of(list), HasSubstr("cannot list"));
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
