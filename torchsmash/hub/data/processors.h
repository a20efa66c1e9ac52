#pragma once

#include <memory>
#include <string>

#include "torchsmash/data/processor.h"
#include "torchsmash/hub/models/settings.h"

namespace torchsmash::hub {

inline constexpr const char* kProcessorFile = "preprocessor_config.json";

/// A processor that keeps the JSON text that it was built from, so that it can be saved.
class ConfiguredProcessor : public Processor {
 public:
  Attachments attachments() const final { return {{kProcessorFile, text}}; }

  std::string text;
};

/// These build a processor from timm's `pretrained_cfg`, and from transformers' settings for the
/// image processor class `kind`.
std::shared_ptr<ConfiguredProcessor> timm_processor(const Settings& settings);
std::shared_ptr<ConfiguredProcessor> image_processor(const Settings& settings,
                                                     const std::string& kind);

/// Builds the processor that a file's text describes. `file` names it in errors.
std::shared_ptr<const Processor> parse_processor(const std::string& text, const std::string& file);

}  // namespace torchsmash::hub
