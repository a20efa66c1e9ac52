#include "torchsmash/hub/models/checkpoint.h"

#include <set>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/stopwatch.h"
#include "torchsmash/base/text.h"
#include "torchsmash/device/cuda_backend.h"
#include "torchsmash/hub/download/remote_repository.h"
#include "torchsmash/hub/tokenizer/tokenizer.h"
#include "torchsmash/runtime/module_file.h"
#include "torchsmash/runtime/module_tensors.h"
#include "torchsmash/torchscript/torch_archive.h"

namespace torchsmash::hub {
namespace {

/// Recognizes buffers that older versions of transformers saved, and that the networks recompute.
bool is_derived(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with(".rotary_emb.inv_freq");
}

/// RMSNorms work in any type, and some checkpoints keep them wider than the rest.
bool is_rms_norm(const std::string& rms_norm_tensor, const std::string& name) {
  return !rms_norm_tensor.empty() && name.ends_with(rms_norm_tensor);
}

at::ScalarType shared_type(const std::set<at::ScalarType>& types) {
  const bool is_half = types == std::set{at::kHalf} || types == std::set{at::kBFloat16};
  return is_half ? *types.begin() : at::kFloat;
}

/// Returns the type that the files' RMSNorm weights share, and that of their other floats.
std::pair<at::ScalarType, at::ScalarType> own_types(const std::string& rms_norm_tensor,
                                                    const std::vector<ModelFile>& files) {
  std::set<at::ScalarType> norms;
  std::set<at::ScalarType> others;
  for (const ModelFile& file : files) {
    for (const auto& [name, shape] : file.shapes()) {
      if (!file.is_compressed(name) && !is_derived(name))
        (is_rms_norm(rms_norm_tensor, name) ? norms : others).insert(file.tensor_type(name));
    }
  }
  return {shared_type(norms), shared_type(others.empty() ? norms : others)};
}

void load_shards(const std::vector<ModuleTensor>& entries, const std::vector<ModelFile>& files,
                 bool mapped, const std::string& source) {
  std::map<std::string, const ModuleTensor*> by_name;
  for (const ModuleTensor& entry : entries) {
    for (const std::string& name : entry.names) {
      by_name[name] = &entry;
      // A checkpoint of the base model, without a head, lacks the first part of each name.
      if (!name.starts_with("lm_head.") && !name.starts_with("proj_out."))
        by_name[name.substr(name.find('.') + 1)] = &entry;
    }
  }
  std::set<const ModuleTensor*> filled;
  for (const ModelFile& file : files) {
    for (const auto& [name, shape] : file.shapes()) {
      if (is_derived(name)) continue;
      if (!by_name.contains(name)) {
        fail("{} holds {:?}, which is no part of the model in config.json", file.name(), name);
      }
      const ModuleTensor* entry = by_name.at(name);
      const at::Tensor& parameter = entry->tensor();
      if (parameter.sizes() != shape) {
        fail("'{}' has shape {} in {}, but config.json implies {}", name, shape, file.name(),
             parameter.sizes().vec());
      }
      if (file.is_compressed(name) || !at::isFloatingType(file.tensor_type(name))) {
        fail("'{}' in {} is not a float tensor", name, file.name());
      }
      const at::Tensor values =
          (mapped && !file.has_parts(name) ? file.reader().map(name) : file.read_tensor(name))
              .to(parameter.scalar_type());
      if (filled.insert(entry).second) {
        parameter.set_data(values);
      } else if (!parameter.equal(values)) {
        fail("'{}' in {} differs from '{}', which config.json ties it to", name, file.name(),
             entry->name());
      }
    }
  }
  for (const ModuleTensor& entry : entries) {
    if (!filled.contains(&entry)) fail("'{}' has no tensor '{}'", source, entry.name());
  }
}

}  // namespace

Checkpoint::Checkpoint(const std::string& source, const ProgressCallback& progress)
    : source_(source) {
  if (!is_file(source)) {
    repository_ = open_repository(source, progress);
    return;
  }
  const ModelFile& file = files_.emplace_back(
      open_tensors(source, "and only a checkpoint can generate text or transcribe"));
  attachments_ = file.attachments();
  if (!file.is_ours())
    repository_ = open_repository(std::filesystem::absolute(source).parent_path(), progress);
}

const std::string* Checkpoint::find(const std::string& name) {
  if (repository_ != nullptr) {
    if (const auto path = repository_->find(name)) attachments_[name] = read_text_file(*path);
  }
  return attachments_.contains(name) ? &attachments_.at(name) : nullptr;
}

const std::string* Checkpoint::find_optional(const std::string& name) {
  try {
    return find(name);
  } catch (const Outage&) {
    throw;
  } catch (const NotCached&) {
    return nullptr;
  }
}

const std::string& Checkpoint::require(const std::string& name) {
  if (const std::string* text = find(name)) return *text;
  fail("'{}' comes with no {}, so it cannot be run", source_, name);
}

Settings Checkpoint::settings(const std::string& name) {
  return Settings(parse_json(require(name), name), name);
}

std::shared_ptr<const Tokenizer> Checkpoint::tokenizer() {
  const std::string name = "tokenizer.json";
  const std::string text = require(name);
  const std::string* config = find_optional("tokenizer_config.json");
  std::shared_ptr<const Tokenizer> result =
      parse_tokenizer(text, config == nullptr ? "{}" : *config);
  replace(name, result->attachments().at(name));
  find_optional("special_tokens_map.json");
  // transformers saves further templates only beside a default one.
  if (find_optional("chat_template.jinja") == nullptr || repository_ == nullptr) return result;
  for (const std::string& path : repository_->list(kChatTemplatesFolder)) {
    if (!chat_template_name(path).empty()) find(path);
  }
  return result;
}

Checkpoint::Loaded Checkpoint::load_into(Model& model, const LoadOptions& options,
                                         const std::string& rms_norm_tensor) {
  if (files_.empty()) {
    for (const std::filesystem::path& path : weight_files(*repository_, source_))
      files_.emplace_back(SafetensorsReader(path));
  }
  const Stopwatch loading;
  const at::NoGradGuard no_grad;
  torch::nn::Module& network = model.module();
  const std::vector<ModuleTensor> entries = tensors_of(network);
  const auto [of_norms, of_others] = options.dtype ? std::pair(*options.dtype, *options.dtype)
                                                   : own_types(rms_norm_tensor, files_);
  for (const ModuleTensor& entry : entries) {
    const at::ScalarType type = is_rms_norm(rms_norm_tensor, entry.name()) ? of_norms : of_others;
    entry.tensor().set_data(at::empty(entry.tensor().sizes(), type));
  }
  if (files_.size() == 1 && files_[0].is_ours()) {
    torchsmash::load_into(network, files_[0]);
  } else {
    load_shards(entries, files_, options.mapped, source_);
  }
  if (!options.device.is_cpu()) network.to(options.device);
  network.eval();
  Loaded loaded{.milliseconds = loading.milliseconds()};
  for (const ModelFile& file : files_) loaded.file_bytes += file.size();
  model.set_name(source_);
  for (auto& [name, text] : attachments_) model.attach(name, std::move(text));
  model.use_batcher(BatcherOptions::saved_in(model.attachments()));
  return loaded;
}

bool Checkpoint::is_quantized() const {
  return std::ranges::any_of(files_, [](const ModelFile& file) {
    return std::ranges::any_of(file.shapes(), [&](const auto& item) {
      return file.is_compressed(item.first) && file.has_codes(item.first);
    });
  });
}

void check_options(const LoadOptions& options) {
  if (options.dtype && !at::isFloatingType(*options.dtype))
    fail("a model cannot compute in {}", c10::toString(*options.dtype));
  check_device(options.device);
  if (!options.kv_bits || options.kv_bits == kFloatCache) return;
  if (options.kv_bits != 8 && options.kv_bits != 4)
    fail("a KV cache has 4, 8 or 32 bits, not {}", *options.kv_bits);
  if (!options.device.is_cpu()) fail("a quantized KV cache runs on the CPU only");
}

}  // namespace torchsmash::hub
