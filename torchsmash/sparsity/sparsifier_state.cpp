#include "torchsmash/sparsity/sparsifier_state.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/io/safetensors.h"
#include "torchsmash/io/weight_entry.h"
#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/codes.h"

namespace torchsmash {
namespace {

using nlohmann::json;

constexpr const char* kManifestKey = "torchsmash_sparsifier";
constexpr int kVersion = 1;

SparsifierState::Item read_item(const SafetensorsReader& file, size_t index, const json& entry) {
  const auto read = [&](const std::string& part) {
    const std::string name = fmt::format("{}.{}", index, part);
    if (!file.entries().contains(name)) fail("{} is damaged: it lacks {:?}", file.name(), name);
    return file.read(name);
  };
  SparsifierState::Item item{.name = entry.at("name").get<std::string>(),
                             .config = entry.at("config"),
                             .state = {.values = entry.at("state")},
                             .data = read("data"),
                             .in_module = entry.at("in_module").get<bool>(),
                             .squashed = entry.at("squashed").get<bool>()};
  const at::Tensor bitmask = read("mask");
  if (bitmask.scalar_type() != at::kByte || bitmask.numel() != packed_bytes(item.data.numel(), 1)) {
    fail("{} is damaged: the mask of {:?} does not fit its data", file.name(), item.name);
  }
  item.mask = from_bitmask(bitmask.view({1, bitmask.numel()}), item.data.numel())
                  .view(item.data.sizes())
                  .to_sparse();
  for (const std::string& key : entry.at("tensors").get<std::vector<std::string>>()) {
    item.state.tensors[key] = read("state." + key);
  }
  return item;
}

}  // namespace

const SparsifierState::Item& SparsifierState::operator[](std::string_view name) const {
  const auto item = std::ranges::find(items, name, &Item::name);
  if (item == items.end()) fail("the state has no item {:?}", name);
  return *item;
}

void SparsifierState::save(const std::filesystem::path& path) const {
  Safetensors file;
  json entries = json::array();
  for (const Item& item : items) {
    const std::string prefix = fmt::format("{}.", entries.size());
    file.tensors[prefix + "data"] = item.data;
    file.tensors[prefix + "mask"] =
        to_bitmask(item.mask.to_dense().to(at::kBool).reshape({1, item.mask.numel()}))[0];
    json keys = json::array();
    for (const auto& [key, tensor] : item.state.tensors) {
      if (!tensor.defined()) continue;
      file.tensors[fmt::format("{}state.{}", prefix, key)] = tensor;
      keys.push_back(key);
    }
    entries.push_back({{"name", item.name},
                       {"config", item.config},
                       {"state", item.state.values},
                       {"tensors", keys},
                       {"in_module", item.in_module},
                       {"squashed", item.squashed}});
  }
  try {
    file.metadata[kManifestKey] = json{{"version", kVersion}, {"items", entries}}.dump();
  } catch (const json::type_error&) {
    fail("an item's name, config or state is not UTF-8 text");
  }
  file.write(path);
}

SparsifierState SparsifierState::load(const std::filesystem::path& path) {
  const SafetensorsReader file(path);
  if (!file.metadata().contains(kManifestKey)) fail("{} is not a sparsifier's state", file.name());
  SparsifierState state;
  try {
    const json manifest =
        parse_json(file.metadata().at(kManifestKey), "the manifest of " + file.name());
    check_version(manifest, kVersion, file.name());
    for (const json& entry : manifest.at("items")) {
      state.items.push_back(read_item(file, state.items.size(), entry));
    }
  } catch (const json::exception& error) {
    fail("{} has a damaged manifest: {}", file.name(), first_line(error));
  }
  return state;
}

}  // namespace torchsmash
