
#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/data/sources.h"
#include "torchsmash/hub/download/archives.h"
#include "torchsmash/hub/download/download_cache.h"
#include "torchsmash/hub/download/http.h"

namespace torchsmash::hub {
namespace {

namespace fs = std::filesystem;

struct Dataset {
  std::string name;
  std::string address;  ///< The URL of the folder that holds its files.
  std::vector<std::string> files;
};

Dataset find_dataset(const std::string& name) {
  const std::vector<std::string> idx = {"train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz",
                                        "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"};
  const std::vector<Dataset> datasets = {
      {"WikiText",
       "https://huggingface.co/datasets/ggml-org/ci/resolve/main",
       {"wikitext-2-raw-v1.zip"}},
      {"MNIST", "https://ossci-datasets.s3.amazonaws.com/mnist", idx},
      {"FashionMNIST",
       "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion", idx},
      {"CIFAR10", "https://www.cs.toronto.edu/~kriz", {"cifar-10-binary.tar.gz"}}};
  std::string plain = normalized(name);
  std::erase_if(plain, [](char c) { return c == '-' || c == '_'; });
  std::vector<std::string> names;
  for (const Dataset& dataset : datasets) {
    if (normalized(dataset.name) == (plain == "wikitext2" ? "wikitext" : plain)) return dataset;
    names.push_back(dataset.name);
  }
  fail("cannot open '{}': No such file or folder, and it is none of the datasets {}", name,
       fmt::join(names, ", "));
}

/// Appends the body of one request. Returns why the file is still incomplete, or an empty string.
std::string download_rest(HttpClient& client, const std::string& url, AppendFile& file,
                          const std::function<void(int64_t total)>& report) {
  const int64_t offset = file.size();
  bool started = false;
  int64_t total = 0;
  std::string refusal;
  const auto receive = [&](const HttpResponse& head, std::string_view bytes) {
    if (!bytes.empty() && !std::exchange(started, true)) {
      if (!head.resumes_at(offset)) {
        // A captive portal's sign-in page must not end up in the cache.
        if (head.status != 200 || (bytes[0] != '\x1F' && !bytes.starts_with("PK")))
          refusal = "the answer is no archive";
        if (refusal.empty()) file.clear();  // The server ignores ranges, and starts again.
      }
      const int64_t length = std::strtoll(head.header("content-length").c_str(), nullptr, 10);
      total = file.size() + std::clamp<int64_t>(length, 0, kLargestDataset);
    }
    if (file.size() > kLargestDataset) refusal = "the answer has more than 1 GiB";
    if (!refusal.empty()) fail_system("{}", refusal);
    file.append(bytes);
    report(total);
  };
  try {
    const HttpResponse response = client.get(url, offset, receive);
    if (!response.failure.empty()) return response.failure;
    if (response.status == 416) file.clear();  // The partial file is unreliable.
    if (response.status / 100 != 2) return fmt::format("HTTP status {}", response.status);
    return started ? "" : "the answer is empty";
  } catch (const Error&) {
    if (refusal.empty()) throw;
    return refusal;
  }
}

void download(const std::string& url, const fs::path& path, const ProgressCallback& progress) {
  Environment environment = read_environment();
  if (environment.offline)
    fail_system("'{}' has not been downloaded, and HF_HUB_OFFLINE is set", path.string());
  environment.token.clear();
  HttpClient client(std::move(environment));
  const std::string stage = "Downloading " + path.filename().string();
  const fs::path partial = path.string() + ".incomplete";
  AppendFile lock(path.parent_path().string() + ".lock");
  lock.lock(stage, progress);
  if (fs::exists(path)) return;
  AppendFile file(partial);
  const auto report = [&](int64_t total) {
    if (progress) progress({stage, file.size(), total});
  };
  constexpr int kAttempts = 4;
  std::string cause;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const int64_t before = file.size();
    cause = download_rest(client, url, file, report);
    if (cause.empty()) return file.move_to(path);
    if (file.size() == before) break;
  }
  if (file.size() == 0 || file.size() > kLargestDataset) fs::remove(partial);
  fail_system("cannot download {}: {}; you can put the file into '{}' yourself",
              path.filename().string(), cause, path.parent_path().string());
}

}  // namespace

fs::path fetch_dataset(const std::string& name, const ProgressCallback& progress) {
  const Dataset dataset = find_dataset(name);
  const DatasetEnvironment environment = read_dataset_environment();
  fs::path folder = environment.cache / dataset.name;
  const std::string address =
      environment.mirror.empty() ? dataset.address : environment.mirror + '/' + dataset.name;
  for (const std::string& file : dataset.files) {
    if (!fs::exists(folder / file))
      download(fmt::format("{}/{}", address, file), folder / file, progress);
  }
  return folder;
}

}  // namespace torchsmash::hub
