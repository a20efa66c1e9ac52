#include "torchsmash/hub/export/saved_model.h"

#include <regex>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/torchscript/torch_archive.h"
#include "torchsmash/weights/format/codec.h"
#include "torchsmash/weights/format/input_transform.h"
#include "torchsmash/weights/format/stored_rows.h"

namespace torchsmash::hub {

SavedModel::SavedModel(const std::filesystem::path& path, std::string target)
    : path_(path),
      target_(std::move(target)),
      file_(open_tensors(path, "and only a language model from the hub can become " + target_)),
      attachments_(file_.attachments()) {
  if (!file_.is_ours())
    fail("{} is a plain checkpoint; export takes a file from smash", file_.name());
  for (const char* name : {"config.json", "tokenizer.json"}) {
    if (!attachments_.contains(name))
      fail("{} has no {}, so it cannot become {}; smash the model's id or folder", file_.name(),
           name, target_);
  }
  config_ = parse_json(attachments_.at("config.json"), "config.json");
  if (is_whisper(Settings(config_))) {
    if (!file_.resized().empty())
      fail("'{}' has lost channels, which Whisper's config cannot express",
           file_.resized().begin()->first);
    return;
  }
  architecture_ = &architecture_of(Settings(config_));
  build_network(Settings(config_));  // It checks the settings.
  set_mlp_width();
}

void SavedModel::set_mlp_width() {
  const std::string& key = architecture_->mlp_width_key;
  const auto is_mlp = [](const auto& item) {
    return item.first.find(".mlp.") != std::string::npos;
  };
  if (const auto other = std::ranges::find_if_not(file_.resized(), is_mlp);
      other != file_.resized().end())
    fail("'{}' has lost channels, which the config of {} cannot express", other->first, target_);
  if (file_.resized().empty()) return;
  std::string first;
  for (const auto& [name, shape] : file_.shapes()) {
    if (!name.ends_with(architecture_->mlp_width_tensor)) continue;
    if (first.empty()) {
      first = name;
      config_[key] = shape.at(0);
    }
    if (config_[key] != shape.at(0)) {
      fail(
          "'{}' has {} neurons and '{}' has {}, but the config of {} holds one width; prune all "
          "MLPs alike",
          first, config_[key].dump(), name, shape.at(0), target_);
    }
  }
}

std::string SavedModel::gguf_name(const std::string& name) const {
  static const std::regex form(
      R"((?:model\.|transformer\.)?(?:(?:layers|h)\.(\d{1,4})\.)?(.{1,40})(\.weight|\.bias))");
  const auto& modules = architecture_->gguf_modules;
  std::smatch parts;
  if (!std::regex_match(name, parts, form) || !modules.contains(parts[2]))
    fail("GGUF has no name for '{}'", name);
  return (parts[1].matched ? "blk." + parts[1].str() + '.' : "") + modules.at(parts[2]) +
         parts[3].str();
}

bool SavedModel::is_embedding(const std::string& name) const {
  return std::ranges::any_of(architecture_->gguf_modules, [&](const auto& names) {
    return names.second.ends_with("_embd") && name.ends_with('.' + names.first + ".weight");
  });
}

bool SavedModel::is_transposed(const std::string& name) const {
  const std::string& mark = architecture_->transposed_layers;
  return !mark.empty() && name.find(mark) != std::string::npos && name.ends_with(".weight");
}

CompressedWeight SavedModel::plain_weight(const std::string& name,
                                          std::initializer_list<std::string_view> codecs) {
  CompressedWeight weight = file_.read_weight(name);
  if (has_factors(weight)) refuse(name, "it has no low-rank factors; --to float folds them in");
  if (has_codes(weight) && std::ranges::count(codecs, codec_of(weight).name) == 0)
    refuse(name,
           fmt::format("it has nothing for the codec {:?}; use --to float, or smash with -a gptq "
                       "alone or with --for",
                       codec_of(weight).name));
  const InputTransform transform = InputTransform::of(weight);
  if (!transform.is_linear() || weight.output_bias.defined())
    refuse(name, "it has no input thresholds or static input quantization");
  if (!transform.is_identity())
    refuse(name,
           "it neither scales nor rotates inputs; smash with -a gptq alone, without hadamard, awq "
           "or smoothquant");
  if (is_sparse(weight)) warn(name, "pruned weights are stored as zeros, and save nothing");
  if (!has_codes(weight)) return weight;
  if (weight.axes[0] != (is_transposed(name) ? 1 : 0))
    refuse(name, "its groups run along the other axis");
  if (is_sparse(weight) && !has_zero_level(weight))
    refuse(name, "these codes have no zero for the pruned weights");
  return weight;
}

void SavedModel::refuse(const std::string& name, std::string_view why) const {
  fail("'{}' is {}, which {} cannot hold: {}", name,
       file_.is_compressed(name) ? file_.read_weight(name).format() : "not compressed", target_,
       why);
}

std::vector<std::string> SavedModel::warnings() const {
  std::vector<std::string> all;
  all.reserve(warned_.size());
  for (const auto& [what, names] : warned_) {
    all.push_back(fmt::format("{}: {}", first_of(names), what));
  }
  return all;
}

}  // namespace torchsmash::hub
