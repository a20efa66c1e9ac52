#include "torchsmash/hub/download/repository.h"

#include <nlohmann/json.hpp>

#include <system_error>
#include <utility>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/download/model_id.h"
#include "torchsmash/hub/download/remote_repository.h"

namespace torchsmash::hub {
namespace fs = std::filesystem;
namespace {

constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

class LocalRepository final : public Repository {
 public:
  explicit LocalRepository(fs::path folder) : folder_(std::move(folder)) {}

  std::optional<fs::path> find(const std::string& name) override {
    if (!stays_inside(name)) fail("{:?} is not a file name inside '{}'", name, folder_.string());
    fs::path path = folder_ / name;
    std::error_code error;
    const fs::file_status status = fs::status(path, error);
    if (!fs::status_known(status)) fail("cannot open '{}': {}", path.string(), error.message());
    if (!fs::is_regular_file(status)) return std::nullopt;
    return path;
  }

  std::set<std::string> list(const std::string& folder) override {
    return files_in(folder_, folder);
  }

 private:
  fs::path folder_;
};

/// Validates the whole index, and then fetches the shards that it lists.
std::vector<fs::path> shards(Repository& repository, const fs::path& index,
                             const std::string& source) {
  const auto json = parse_json(read_text_file(index), fmt::format("{} of '{}'", kIndex, source));
  const auto map = json.find("weight_map");
  if (map == json.end() || !map->is_object() || map->empty()) {
    fail("{} of '{}' has no weight_map that lists the shards", kIndex, source);
  }
  std::set<std::string> names;
  for (const auto& [tensor, shard] : map->items()) {
    if (!shard.is_string() || !stays_inside(shard.get<std::string>())) {
      fail("{} of '{}' puts {:?} in something other than a file of that model", kIndex, source,
           tensor);
    }
    names.insert(shard.get<std::string>());
  }
  std::vector<fs::path> paths;
  for (const std::string& name : names) {
    const auto path = repository.find(name);
    if (!path) fail("'{}' lacks the shard '{}' that its {} lists", source, name, kIndex);
    paths.push_back(*path);
  }
  return paths;
}

}  // namespace

bool is_file(const fs::path& path) {
  std::error_code absent;
  return fs::is_regular_file(path, absent);
}

std::set<std::string> files_in(const fs::path& root, const std::string& folder) {
  std::set<std::string> names;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(root / folder, absent)) {
    if (entry.is_regular_file(absent))
      names.insert(folder + '/' + entry.path().filename().string());
  }
  return names;
}

std::unique_ptr<Repository> open_repository(const std::string& source, ProgressCallback progress) {
  std::error_code error;
  const fs::file_status status = fs::status(source, error);
  if (fs::is_directory(status)) return std::make_unique<LocalRepository>(source);
  if (fs::exists(status)) fail("'{}' is a file, not a model's folder", source);
  if (auto id = parse_model_id(source)) {
    return open_remote_repository(std::move(*id), std::move(progress));
  }
  if (!fs::status_known(status)) fail("cannot open '{}': {}", source, error.message());
  fail("cannot open '{}': no such file or folder", source);
}

std::vector<fs::path> weight_files(Repository& repository, const std::string& source) {
  try {
    if (const auto single = repository.find(kWeights)) return {*single};
  } catch (const NotCached& unknown) {
    // A client that downloads a whole sharded model leaves no note that the single file is missing.
    std::optional<fs::path> index;
    try {
      index = repository.find(kIndex);
    } catch (const NotCached&) {
      throw unknown;
    }
    if (!index) throw;
    return shards(repository, *index, source);
  }
  if (const auto index = repository.find(kIndex)) return shards(repository, *index, source);
  for (const char* pickle : {"pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (repository.contains(pickle)) {
      fail("'{}' has its weights only as {}, which is not read; convert them to safetensors",
           source, pickle);
    }
  }
  fail("'{}' has neither {} nor {}", source, kWeights, kIndex);
}

}  // namespace torchsmash::hub
