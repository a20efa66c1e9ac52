#include "torchsmash/io/model_file.h"

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/weights/format/stored_rows.h"

namespace torchsmash {
namespace {

using nlohmann::json;

constexpr const char* kManifestKey = "torchsmash";
constexpr std::string_view kAttachmentPrefix = "torchsmash/";

}  // namespace

Safetensors to_safetensors(const ModelContents& contents) {
  Safetensors file{.tensors = contents.tensors};
  json weights = json::object();
  for (const auto* group : {&contents.weights, &contents.sparse_tensors}) {
    for (const auto& [name, weight] : *group) {
      WeightEntry entry = WeightEntry::of(weight);
      entry.packed = group == &contents.weights;
      for (const Part* part : entry.parts) {
        if (!file.tensors.emplace(part->of(name), weight.*part->tensor).second) {
          fail("'{}' names both a tensor and a part of a compressed weight", part->of(name));
        }
      }
      weights[name] = entry.to_json();
    }
  }
  json manifest = {
      {"version", kFormatVersion}, {"weights", weights}, {"aliases", contents.aliases}};
  if (!contents.resized.empty()) manifest["resized"] = contents.resized;
  file.metadata[kManifestKey] = manifest.dump();
  for (const auto& [name, text] : contents.attachments) {
    file.metadata[std::string(kAttachmentPrefix) + name] = text;
  }
  return file;
}

ModelFile::ModelFile(SafetensorsReader reader) : reader_(std::move(reader)) {
  for (const auto& [tensor, entry] : reader_.entries()) shapes_.emplace(tensor, entry.shape);
  aliases_ = reader_.aliases();
  if (!is_ours()) return;
  try {
    parse_manifest(parse_json(reader_.metadata().at(kManifestKey), "the manifest of " + name()));
  } catch (const json::exception& error) {
    fail("{} has a damaged manifest: {}", name(), first_line(error));
  }
}

bool ModelFile::is_ours() const { return reader_.metadata().contains(kManifestKey); }

void ModelFile::parse_manifest(const json& manifest) {
  check_version(manifest, kFormatVersion, name());
  check_keys(manifest, {"version", "weights", "aliases", "resized"}, name());
  for (const auto& [weight, entry] : manifest.at("weights").items()) add_weight(weight, entry);
  manifest.at("aliases").get_to(aliases_);
  for (const auto& [alias, target] : aliases_) {
    if (shapes_.contains(alias) || !shapes_.contains(target)) {
      fail("{} is damaged: {:?} cannot be an alias of {:?}", name(), alias, target);
    }
  }
  for (const auto& [tensor, shape] : manifest.value("resized", json::object_t())) {
    const std::vector<int64_t>& built = resized_[tensor] = integers(shape, name());
    if (!shapes_.contains(tensor) ||
        !std::ranges::equal(shapes_.at(tensor), built, std::less_equal()))
      fail("{} is damaged: {:?} cannot have had the shape {}", name(), tensor, built);
  }
}

void ModelFile::add_weight(const std::string& name, const json& entry) {
  const std::string owner = fmt::format("{:?} in {}", name, reader_.name());
  WeightEntry stored = WeightEntry::parse(entry, owner);
  for (const Part* part : stored.parts) {
    if (has_parts(part->of(name)) || shapes_.erase(part->of(name)) == 0)
      fail("{} lacks its {}", owner, part->name);
  }
  if (reader_.entries().contains(name)) fail("{} is stored both plain and compressed", owner);
  shapes_.emplace(name, stored.weight.shape);
  weights_.emplace(name, std::move(stored));
}

Attachments ModelFile::attachments() const {
  Attachments attachments;
  for (const auto& [key, text] : reader_.metadata()) {
    if (key.starts_with(kAttachmentPrefix))
      attachments[key.substr(kAttachmentPrefix.size())] = text;
  }
  return attachments;
}

std::map<std::string, std::string> ModelFile::foreign_metadata() const {
  std::map<std::string, std::string> metadata = reader_.metadata();
  std::erase_if(metadata, [](const auto& item) {
    return item.first == kManifestKey || item.first.starts_with(kAttachmentPrefix);
  });
  return metadata;
}

bool ModelFile::is_compressed(const std::string& name) const {
  return has_parts(name) && weights_.at(name).packed;
}

bool ModelFile::has_codes(const std::string& name) const {
  return torchsmash::has_codes(weights_.at(name).weight);
}

at::ScalarType ModelFile::tensor_type(const std::string& name) const {
  if (!has_parts(name)) return reader_.entries().at(name).type;
  const WeightEntry& entry = weights_.at(name);
  const auto factors =
      std::ranges::count(entry.parts, &CompressedWeight::low_rank_up, &Part::tensor);
  if (!has_values(entry.weight) || factors > 0) return at::kFloat;
  const at::ScalarType type = reader_.entries().at(kParts[0].of(name)).type;
  return at::isFloatingType(type) ? type : at::kFloat;
}

at::Tensor ModelFile::read_tensor(const std::string& name) const {
  return has_parts(name) ? read_weight(name).dequantize().to(tensor_type(name))
                         : reader_.read(name);
}

CompressedWeight ModelFile::read_weight(const std::string& name) const {
  return weights_.at(name).read([&](const Part& part) { return reader_.read(part.of(name)); },
                                fmt::format("{:?} in {}", name, reader_.name()));
}

}  // namespace torchsmash
