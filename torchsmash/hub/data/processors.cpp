#include "torchsmash/hub/data/processors.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/hub/data/data.h"
#include "torchsmash/hub/data/whisper_processor.h"
#include "torchsmash/hub/download/remote_repository.h"

namespace torchsmash::hub {
namespace {

std::shared_ptr<ConfiguredProcessor> build(const Settings& settings, const std::string& file) {
  if (settings.has("pretrained_cfg")) return timm_processor(settings.section("pretrained_cfg"));
  if (settings.has("input_size") && settings.has("mean")) return timm_processor(settings);
  const std::string type = settings.text(
      settings.has("image_processor_type") ? "image_processor_type" : "feature_extractor_type");
  if (type == "WhisperFeatureExtractor") return std::make_shared<WhisperProcessor>(settings);
  if (type.empty() && !settings.has("image_mean")) fail("{} describes no processor", file);
  // The oldest files name no class, and are ViT's.
  return image_processor(settings, type.empty()
                                       ? "ViT"
                                       : type.substr(0, std::min(type.find("ImageProcessor"),
                                                                 type.find("FeatureExtractor"))));
}

std::filesystem::path find_settings(const std::string& source, const ProgressCallback& progress) {
  if (is_file(source)) return source;
  const auto repository = open_repository(source, progress);
  std::optional<std::filesystem::path> path;
  try {
    path = repository->find(kProcessorFile);
  } catch (const NotCached&) {
    // timm's own downloads leave no note that this file is missing.
    if (!source.starts_with("timm/")) throw;
  }
  if (!path && !source.starts_with("timm/")) path = repository->find("processor_config.json");
  if (!path) path = repository->find("config.json");
  if (!path) fail("'{}' has neither {} nor timm's config.json", source, kProcessorFile);
  return *path;
}

}  // namespace

std::shared_ptr<const Processor> parse_processor(const std::string& text, const std::string& file) {
  nlohmann::json values = parse_json(text, file);
  // A composite processor, as transformers 5 saves Whisper's and CLIP's, nests the part needed
  // here.
  for (const char* part : {"image_processor", "feature_extractor"}) {
    if (values.contains(part) && values[part].is_object()) values = nlohmann::json(values[part]);
  }
  const auto processor = build(Settings(values, file), file);
  values.erase("mel_filters");  // They are large, and follow from the rest.
  processor->text = values.dump();
  return processor;
}

std::shared_ptr<const Processor> load_processor(const std::string& source,
                                                const ProgressCallback& progress) {
  const std::filesystem::path path = find_settings(source, progress);
  return parse_processor(read_text_file(path), fmt::format("'{}'", path.string()));
}

std::shared_ptr<const Processor> processor_of(const Model& model) {
  const auto found = model.attachments().find(kProcessorFile);
  if (found == model.attachments().end()) return nullptr;
  return parse_processor(found->second, fmt::format("{} in {}", kProcessorFile, model.name()));
}

}  // namespace torchsmash::hub
