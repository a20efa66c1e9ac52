#include "torchsmash/hub/models/checkpoint.h"

#include <set>

#include "torchsmash/base/fail.h"
#include "torchsmash/runtime/module_file.h"
#include "torchsmash/runtime/module_tensors.h"

namespace torchsmash::hub {
namespace {

/// Recognizes buffers that older versions of transformers saved, and that the networks recompute.
bool is_derived(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with(".rotary_emb.inv_freq");
}

/// RMSNorms work in any type, and some checkpoints keep them wider than the rest.
bool is_rms_norm(const Architecture& architecture, const std::string& name) {
  return !architecture.rms_norm_tensor.empty() && name.ends_with(architecture.rms_norm_tensor);
}

struct Types {
  at::ScalarType of_norms;
  at::ScalarType of_others;
};

at::ScalarType shared_type(const std::set<at::ScalarType>& types) {
  const bool is_half = types == std::set{at::kHalf} || types == std::set{at::kBFloat16};
  return is_half ? *types.begin() : at::kFloat;
}

Types own_types(const Architecture& architecture, const std::vector<ModelFile>& files) {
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

}  // namespace

void load_weights(torch::nn::Module& network, const Architecture& architecture,
                  const std::vector<ModelFile>& files, const LoadOptions& options,
                  const std::string& source) {
  const at::NoGradGuard no_grad;
  const std::vector<ModuleTensor> entries = tensors_of(network);
  const Types types =
      options.dtype ? Types{*options.dtype, *options.dtype} : own_types(architecture, files);
  for (const ModuleTensor& entry : entries) {
    const at::ScalarType type =
        is_rms_norm(architecture, entry.name()) ? types.of_norms : types.of_others;
    entry.tensor().set_data(at::empty(entry.tensor().sizes(), type));
  }
  if (files.size() == 1 && files[0].is_ours()) {
    load_into(network, files[0]);
  } else {
    load_shards(entries, files, options.mapped, source);
  }
}

}  // namespace torchsmash::hub
