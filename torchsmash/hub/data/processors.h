#pragma once

#include <memory>
#include <string>

#include "torchsmash/data/processor.h"
#include "torchsmash/hub/models/settings.h"

namespace torchsmash::hub {

inline constexpr const char* kProcessorFile = "preprocessor_config.json";

/// Remembers the text that it was built from.
class ConfiguredProcessor : public Processor {
 public:
  Attachments attachments() const final { return {{kProcessorFile, text}}; }

  std::string text;
};

/// From timm's `pretrained_cfg`, and from transformers' settings for the class `kind`.
std::shared_ptr<ConfiguredProcessor> timm_processor(const Settings& settings);
std::shared_ptr<ConfiguredProcessor> image_processor(const Settings& settings,
                                                     const std::string& kind);
std::shared_ptr<ConfiguredProcessor> whisper_processor(const Settings& settings);

/// What a folder's images or sound go through when no processor is given.
std::shared_ptr<const Processor> plain_processor();

}  // namespace torchsmash::hub
