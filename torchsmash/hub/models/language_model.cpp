#include "torchsmash/hub/models/language_model.h"

#include <set>

#include "torchsmash/base/counted_call.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/stopwatch.h"
#include "torchsmash/base/text.h"
#include "torchsmash/device/cuda_backend.h"
#include "torchsmash/hub/download/remote_repository.h"
#include "torchsmash/hub/download/repository.h"
#include "torchsmash/hub/models/architecture.h"
#include "torchsmash/hub/tokenizer/tokenizer.h"
#include "torchsmash/io/model_file.h"
#include "torchsmash/runtime/module_file.h"
#include "torchsmash/runtime/module_tensors.h"
#include "torchsmash/torchscript/torch_archive.h"

namespace torchsmash::hub {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfig = "config.json";
constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kTokenizer = "tokenizer.json";

/// Finds a model's files in a repository, or among the attachments of a torchsmash file.
class ModelSource {
 public:
  ModelSource(const std::string& source, const ProgressCallback& progress) : source_(source) {
    if (!is_file(source)) {
      repository_ = open_repository(source, progress);
      return;
    }
    const ModelFile& file = files_.emplace_back(
        open_tensors(source, "which has no tokenizer and cannot generate text"));
    attachments_ = file.attachments();
    if (!file.is_ours())
      repository_ = open_repository(fs::absolute(source).parent_path(), progress);
  }

  /// Returns null if the model has no such file.
  const std::string* find(const std::string& name) {
    if (repository_ != nullptr) {
      if (const auto path = repository_->find(name)) attachments_[name] = read_text_file(*path);
    }
    return attachments_.contains(name) ? &attachments_.at(name) : nullptr;
  }

  /// Finds an optional file. It also returns null if an offline cache knows nothing of the file.
  const std::string* find_optional(const std::string& name) {
    try {
      return find(name);
    } catch (const Outage&) {
      throw;
    } catch (const NotCached&) {
      return nullptr;
    }
  }

  /// transformers saves further templates only beside a default one.
  void find_chat_templates() {
    if (find_optional("chat_template.jinja") == nullptr || repository_ == nullptr) return;
    for (const std::string& name : repository_->list(kChatTemplatesFolder)) {
      if (!chat_template_name(name).empty()) find(name);
    }
  }

  const std::string& require(const std::string& name) {
    if (const std::string* text = find(name)) return *text;
    fail("'{}' comes with no {}, so it cannot be run as a language model", source_, name);
  }

  const std::vector<ModelFile>& weights() {
    if (files_.empty()) {
      for (const fs::path& path : weight_files(*repository_, source_)) {
        files_.emplace_back(SafetensorsReader(path));
      }
    }
    return files_;
  }

  Attachments& attachments() { return attachments_; }

 private:
  std::string source_;
  std::unique_ptr<Repository> repository_;
  std::vector<ModelFile> files_;
  Attachments attachments_;
};

/// Recognizes buffers that older versions of transformers saved, and that the networks recompute.
bool is_derived(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with(".rotary_emb.inv_freq");
}

/// RMSNorms work in any type, and some checkpoints keep them wider than the rest.
bool is_rms_norm(const Architecture& architecture, const std::string& name) {
  return !architecture.rms_norm_tensor.empty() && name.ends_with(architecture.rms_norm_tensor);
}

at::ScalarType shared_type(const std::set<at::ScalarType>& types) {
  const bool is_half = types == std::set{at::kHalf} || types == std::set{at::kBFloat16};
  return is_half ? *types.begin() : at::kFloat;
}

/// Returns the type that the files' RMSNorm weights share, and that of their other floats.
std::pair<at::ScalarType, at::ScalarType> own_types(const Architecture& architecture,
                                                    const std::vector<ModelFile>& files) {
  std::set<at::ScalarType> norms;
  std::set<at::ScalarType> others;
  for (const ModelFile& file : files) {
    for (const auto& [name, shape] : file.shapes()) {
      if (!file.is_compressed(name) && !is_derived(name))
        (is_rms_norm(architecture, name) ? norms : others).insert(file.tensor_type(name));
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
      if (!name.starts_with("lm_head.")) by_name[name.substr(name.find('.') + 1)] = &entry;
    }
  }
  std::set<const ModuleTensor*> filled;
  for (const ModelFile& file : files) {
    for (const auto& [name, shape] : file.shapes()) {
      if (is_derived(name)) continue;
      if (!by_name.contains(name)) {
        fail("{} holds {:?}, which is no part of the language model in config.json", file.name(),
             name);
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

/// Loads a new network's weights from a torchsmash file, or from the shards of a transformers
/// checkpoint. Without a `dtype`, it uses the type that the files' floats share, or else float32. A
/// Llama's RMSNorm weights may keep a type of their own.
void load_weights(torch::nn::Module& network, const Architecture& architecture,
                  const std::vector<ModelFile>& files, const LoadOptions& options,
                  const std::string& source) {
  const at::NoGradGuard no_grad;
  const std::vector<ModuleTensor> entries = tensors_of(network);
  const auto [of_norms, of_others] =
      options.dtype ? std::pair(*options.dtype, *options.dtype) : own_types(architecture, files);
  for (const ModuleTensor& entry : entries) {
    const at::ScalarType type = is_rms_norm(architecture, entry.name()) ? of_norms : of_others;
    entry.tensor().set_data(at::empty(entry.tensor().sizes(), type));
  }
  if (files.size() == 1 && files[0].is_ours()) {
    load_into(network, files[0]);
  } else {
    load_shards(entries, files, options.mapped, source);
  }
}

}  // namespace

LanguageModel load_language_model(const std::string& source, const LoadOptions& options) {
  if (options.dtype && !at::isFloatingType(*options.dtype)) {
    fail("a language model cannot compute in {}", c10::toString(*options.dtype));
  }
  check_device(options.device);
  CountedCall counted("load");
  // The small files come first, so that an unsupported model is refused before a long download.
  ModelSource parts(source, options.progress);
  const Settings config(parse_json(parts.require(kConfig), kConfig));
  config.require("is_causal", true);
  LanguageModel model(build_network(config));
  const std::string tokenizer = parts.require(kTokenizer);
  const std::string* tokenizer_config = parts.find_optional("tokenizer_config.json");
  model.tokenizer_ =
      parse_tokenizer(tokenizer, tokenizer_config == nullptr ? "{}" : *tokenizer_config);
  parts.attachments()[kTokenizer] = model.tokenizer_->attachments().at(kTokenizer);
  // These are only carried along, for an export.
  parts.find_optional("special_tokens_map.json");
  parts.find_chat_templates();
  model.end_tokens_ = config.tokens("eos_token_id");
  if (const std::string* text = parts.find_optional(kGenerationConfig)) {
    const Settings generation(parse_json(*text, kGenerationConfig), kGenerationConfig);
    if (generation.has("eos_token_id")) model.end_tokens_ = generation.tokens("eos_token_id");
  }
  const auto starts =
      config.has("bos_token_id") ? config.tokens("bos_token_id") : model.end_tokens_;
  if (!starts.empty()) model.start_token_ = starts.front();

  counted.describe(parts.attachments());
  const std::vector<ModelFile>& files = parts.weights();
  const Stopwatch loading;  // Download time is not counted.
  load_weights(model.module(), architecture_of(config), files, options, source);
  if (!options.device.is_cpu()) model.module().to(options.device);
  model.module().eval();
  int64_t file_bytes = 0;
  for (const ModelFile& file : files) file_bytes += file.size();
  model.set_loaded_from(file_bytes, loading.milliseconds());
  model.set_name(source);
  model.set_example_inputs({at::zeros({1, 1}, at::kLong)});
  for (auto& [name, text] : parts.attachments()) model.attach(name, std::move(text));
  model.use_batcher(BatcherOptions::saved_in(model.attachments()));
  return model;
}

}  // namespace torchsmash::hub
