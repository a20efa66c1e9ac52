#include "torchsmash/fail.h"

#include "torchsmash/hub/data/sources.h"
#include "torchsmash/hub/http.h"
#include "torchsmash/io/files.h"
#include "torchsmash/io/text.h"

namespace torchsmash::hub {
namespace {

namespace fs = std::filesystem;

struct Dataset {
  std::string name;
  std::string address;  ///< Of the folder with its files.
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

void download(const std::string& url, const fs::path& path, const ProgressCallback& progress) {
  Environment environment = read_environment();
  if (environment.offline)
    fail_system("'{}' has not been downloaded, and HF_HUB_OFFLINE is set", path.string());
  environment.token.clear();
  HttpClient client(std::move(environment));
  OutputFile out(path);
  const std::string stage = "Downloading " + path.filename().string();
  int64_t done = 0;
  std::string start;
  const HttpResponse response =
      client.get(url, 0, [&](const HttpResponse& head, std::string_view bytes) {
        out.write(std::as_bytes(std::span(bytes)));
        if (start.size() < 2) start += bytes;
        done += std::ssize(bytes);
        if (progress)
          progress({stage, done, std::strtoll(head.header("content-length").c_str(), nullptr, 10)});
      });
  std::string cause = response.failure;
  if (cause.empty() && response.status != 200)
    cause = fmt::format("HTTP status {}", response.status);
  // A network's sign-in page must not end up in the cache.
  if (cause.empty() && !start.starts_with("\x1F\x8B") && !start.starts_with("PK"))
    cause = "the answer is no archive";
  if (!cause.empty())
    fail_system("cannot download {}: {}; you can put the file into '{}' yourself",
                path.filename().string(), cause, path.parent_path().string());
  out.commit();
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
