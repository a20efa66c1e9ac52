#include "torchsmash/io/model_file.h"

#include <algorithm>

#include "torchsmash/fail.h"
#include "torchsmash/io/text.h"

namespace torchsmash {
namespace {

using nlohmann::json;

constexpr const char* kManifestKey = "torchsmash";
constexpr std::string_view kAttachmentPrefix = "torchsmash/";

/// Going on without a part that we do not know would give wrong results.
[[noreturn]] void refuse(std::string_view what, std::string_view name, std::string_view owner) {
  fail("{} has the {} {:?}, which this version of torchsmash does not know", owner, what, name);
}

void check_keys(const json& object, std::initializer_list<std::string_view> known,
                std::string_view owner) {
  for (const auto& [key, value] : object.get_ref<const json::object_t&>()) {
    if (std::ranges::find(known, key) == known.end()) refuse("field", key, owner);
  }
}

/// Adds the weight's parts to `file`, and returns its entry in the manifest.
json add_parts(const std::string& name, const CompressedWeight& weight, Safetensors& file) {
  json parts = json::array();
  for (const Part& part : kParts) {
    if (!(weight.*part.tensor).defined()) continue;
    parts.push_back(part.name);
    if (!file.tensors.emplace(part.of(name), weight.*part.tensor).second) {
      fail("'{}' names both a tensor and a part of a compressed weight", part.of(name));
    }
  }
  json entry = {{"shape", weight.shape},
                {"axes", weight.axes},
                {"bits", weight.bits},
                {"group_size", weight.group_size},
                {"activations", weight.activations == Activations::kInt8 ? "int8" : "float"},
                {"parts", parts}};
  if (weight.positions.defined()) entry["pattern"] = {weight.pattern.kept, weight.pattern.run};
  return entry;
}

}  // namespace

Safetensors to_safetensors(const ModelContents& contents) {
  Safetensors file{.tensors = contents.tensors};
  json weights = json::object();
  for (const auto& [name, weight] : contents.weights) weights[name] = add_parts(name, weight, file);
  for (const auto& [name, weight] : contents.sparse_tensors) {
    weights[name] = add_parts(name, weight, file);
    weights[name]["packed"] = false;
  }
  const json manifest = {
      {"version", kFormatVersion}, {"weights", weights}, {"aliases", contents.aliases}};
  file.metadata[kManifestKey] = manifest.dump();
  for (const auto& [name, text] : contents.attachments) {
    file.metadata[std::string(kAttachmentPrefix) + name] = text;
  }
  return file;
}

ModelFile::ModelFile(SafetensorsReader reader) : reader_(std::move(reader)) {
  for (const auto& [tensor, entry] : reader_.entries()) shapes_.emplace(tensor, entry.shape);
  if (!is_ours()) return;
  try {
    parse_manifest(parse_json(reader_.metadata().at(kManifestKey), "the manifest of " + name()));
  } catch (const json::exception& error) {
    fail("{} has a damaged manifest: {}", name(), first_line(error));
  }
}

bool ModelFile::is_ours() const { return reader_.metadata().contains(kManifestKey); }

void ModelFile::parse_manifest(const json& manifest) {
  const auto version = manifest.at("version").get<int64_t>();
  if (version < 1 || version > kFormatVersion) {
    fail("{} has format version {}, and this torchsmash reads up to version {}; upgrade it", name(),
         version, kFormatVersion);
  }
  check_keys(manifest, {"version", "weights", "aliases"}, name());
  for (const auto& [weight, entry] : manifest.at("weights").items()) add_weight(weight, entry);
  manifest.at("aliases").get_to(aliases_);
  for (const auto& [alias, target] : aliases_) {
    if (shapes_.contains(alias) || !shapes_.contains(target)) {
      fail("{} is damaged: {:?} cannot be an alias of {:?}", name(), alias, target);
    }
  }
}

void ModelFile::add_weight(const std::string& name, const json& entry) {
  const std::string owner = fmt::format("{:?} in {}", name, reader_.name());
  check_keys(entry,
             {"shape", "axes", "bits", "group_size", "activations", "parts", "pattern", "packed"},
             owner);
  StoredWeight stored;
  entry.at("shape").get_to(stored.weight.shape);
  entry.at("axes").get_to(stored.weight.axes);
  entry.at("bits").get_to(stored.weight.bits);
  entry.at("group_size").get_to(stored.weight.group_size);
  stored.packed = entry.value("packed", true);
  const auto pattern = entry.value("pattern", std::pair(0, 0));
  stored.weight.pattern = {pattern.first, pattern.second};
  const auto activations = entry.at("activations").get<std::string>();
  if (activations != "int8" && activations != "float") refuse("activations", activations, owner);
  stored.weight.activations = activations == "int8" ? Activations::kInt8 : Activations::kFloat;
  for (const std::string& word : entry.at("parts").get<std::vector<std::string>>()) {
    const Part* part = std::ranges::find(kParts, word, &Part::name);
    if (part == std::end(kParts)) refuse("part", word, owner);
    if (has_parts(part->of(name)) || shapes_.erase(part->of(name)) == 0) {
      fail("{} lacks its {}", owner, word);
    }
    stored.parts.push_back(part);
  }
  if (std::ranges::count(stored.parts, &kParts[0]) == 0) fail("{} lacks its values", owner);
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

at::ScalarType ModelFile::tensor_type(const std::string& name) const {
  if (!has_parts(name)) return reader_.entries().at(name).type;
  const at::ScalarType type = reader_.entries().at(kParts[0].of(name)).type;
  return at::isFloatingType(type) ? type : at::kFloat;
}

at::Tensor ModelFile::read_tensor(const std::string& name) const {
  return has_parts(name) ? read_weight(name).dequantize().to(tensor_type(name))
                         : reader_.read(name);
}

CompressedWeight ModelFile::read_weight(const std::string& name) const {
  const StoredWeight& stored = weights_.at(name);
  CompressedWeight weight = stored.weight;
  for (const Part* part : stored.parts) weight.*part->tensor = reader_.read(part->of(name));
  try {
    weight.validate();
  } catch (const Error& error) {
    fail("{:?} in {} is damaged: {}", name, reader_.name(), error.what());
  }
  return weight;
}

}  // namespace torchsmash
