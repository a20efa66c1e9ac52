#include "torchsmash/smash/checkpoint.h"

#include <array>
#include "torchsmash/algorithms/options.h"
#include "torchsmash/fail.h"
#include "torchsmash/runtime/counted_call.h"
#include "torchsmash/smash/compressor.h"
#include "torchsmash/smash/file_weights.h"
#include "torchsmash/smash/plan.h"
#include "torchsmash/smash/recipe.h"
#include "torchsmash/smash/safeguards.h"
#include "torchsmash/smash/weight_spool.h"

namespace torchsmash {
namespace {

bool is_computable(at::ScalarType type) {
  return at::isFloatingType(type) && c10::elementSize(type) > 1;
}

/// Whether the weight of its module is integers or 8-bit floats, which it then helps to decode.
bool accompanies_codes(const ModelFile& file, const std::string& name) {
  const std::string weight = name.substr(0, name.rfind('.') + 1) + "weight";
  return file.shapes().contains(weight) && !is_computable(file.tensor_type(weight));
}

/// Nothing but its name and shape says what a tensor is for, unless an earlier plan does.
Usage usage_of(const ModelFile& file, const WeightReport& weight) {
  if (!is_computable(file.tensor_type(weight.name)))
    return {.remark = "not floats of 16 bits or more"};
  if (std::string reason = never_compressed(placeholder(weight.shape, at::kFloat)); !reason.empty())
    return Usage::other(std::move(reason));
  if (accompanies_codes(file, weight.name)) return {.remark = "it belongs to a quantized weight"};
  if (weight.name.ends_with("bias")) return {.remark = "a bias"};
  if (weight.role != Role::kOther)
    return {.role = weight.role,
            .fusable = weight.kernel != kDenseKernel,
            .may_be_grouped = weight.role == Role::kConvolution};
  if (!weight.skipped.empty()) return {.remark = weight.skipped};
  const bool is_table = weight.shape[0] == 1 && !weight.name.ends_with("weight");
  return {.role = is_table                   ? Role::kEmbedding
                  : weight.shape.size() == 2 ? Role::kLinear
                                             : Role::kConvolution,
          .remark = is_table ? "taken as a table" : "taken as [out, in]"};
}

/// Checks each row the first time that it is read.
WeightRows with_checks(WeightRows rows) {
  rows.read = [read = rows.read, name = rows.name, checked = int64_t{0}](int64_t begin,
                                                                         int64_t end) mutable {
    at::Tensor values = read(begin, end);
    if (end > checked) check_values(name, values, /*must_be_finite=*/true);
    checked = std::max(checked, end);
    return values;
  };
  return rows;
}

void check_config(const SmashConfig& config) {
  if (!config.data().empty()) fail("a checkpoint has no forward to run, so it takes no data");
  if (const SmashConfig::Step* step = rewriting_step(config))
    fail("{} rewrites TorchScript's graphs, and a checkpoint has none", step->algorithm);
  for (const char* name : {Structured::kName, Batching::kName}) {
    if (config.contains(name))
      fail("{} needs the model's forward, and a checkpoint has none", name);
  }
  if (const SmashConfig::Step* step = calibrated_step(config))
    fail("{} needs to run the model on data, and a checkpoint has no forward", step->algorithm);
}

/// The scales and zero points that another quantizer stored beside its codes look like weights.
void refuse_quantized(const SmashReport& report) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 9> kMarks = {{
      {".weight_scale_inv", "FP8"},
      {".scale_weight", "FP8"},
      {".weight_scale", "FP8 or compressed-tensors"},
      {".weight_packed", "compressed-tensors"},
      {".qweight", "GPTQ or AWQ"},
      {".weight.absmax", "bitsandbytes"},
      {".SCB", "bitsandbytes"},
      {".W_q", "HQQ"},
      {"_proj_scales", "MXFP4"},
  }};
  for (const WeightReport& weight : report.weights) {
    for (const auto& [ending, scheme] : kMarks) {
      if (('.' + weight.name).ends_with(ending))
        fail(
            "the checkpoint is quantized already: '{}' is part of {} weights; start from its float "
            "original",
            weight.name, scheme);
    }
  }
}

Layer layer_of(const ModelFile& file, const WeightReport& weight) {
  Layer layer;
  layer.names = weight.tied;
  layer.names.insert(layer.names.begin(), weight.name);
  layer.is_parameter = true;
  layer.usage = usage_of(file, weight);
  if (is_named_as_head(layer)) layer.usage.head = Head::kNamed;
  return layer;
}

/// A parameter that is only copied may hold infinity, but not NaN.
void check_copied(const ModelFile& file, const std::string& name) {
  const bool is_parameter = name.ends_with("weight") || name.ends_with("bias");
  if (!is_parameter || file.has_parts(name) || !is_computable(file.tensor_type(name))) return;
  file.reader().stream(name, [&](const at::Tensor& values) {
    check_values(name, values, /*must_be_finite=*/false);
  });
}

/// Updates `report`, which starts as that of the file, and returns which weights were compressed.
std::vector<bool> compress(FileWeights& source, const SmashConfig& given, SmashReport& report,
                           WeightSpool* spool, const ProgressCallback& progress) {
  const SmashConfig config = with_default_algorithm(given);
  check_config(config);
  const ModelFile& file = source.file();
  refuse_quantized(report);
  std::vector<Layer> layers;
  std::vector<WeightRows> weights;
  for (WeightReport& weight : report.weights) {
    const Usage& usage = layers.emplace_back(layer_of(file, weight)).usage;
    weight.role = usage.role;
    std::optional<CompressedWeight> stored;
    if (file.has_parts(weight.name)) stored = file.read_weight(weight.name);
    const bool is_open = weight.role != Role::kOther && (!stored || is_only_pruned(*stored));
    const bool has_thresholds = stored && has_only_thresholds(*stored);
    stored.reset();  // `rows_of` reads its own copy.
    weights.push_back(is_open ? with_checks(source.rows_of(weight.name, weight.role))
                              : WeightRows());
    weights.back().has_thresholds = has_thresholds;
    if (!weight.algorithm.empty()) continue;
    weight.skipped = is_open                           ? "not in target_modules"
                     : file.is_compressed(weight.name) ? "packed already"
                                                       : usage.remark;
  }
  if (given.steps().empty()) add_safeguards(layers, weights, /*calibrates=*/false);
  const auto sink = [&](size_t i, int64_t first, const CompressedWeight& piece) {
    if (spool != nullptr) spool->add(weights[i], first, piece);
  };
  Compressor compressor(config, layers, weights, report, sink, progress);
  for (size_t i = 0; i < layers.size(); ++i) {
    if (!compressor.takes(i)) check_copied(file, layers[i].name());
  }
  compressor.compress_without_data();
  compressor.finish();
  compressor.check_any_compressed();
  std::vector<bool> compressed(layers.size());
  for (size_t i = 0; i < layers.size(); ++i) compressed[i] = compressor.is_compressed(i);
  return compressed;
}

/// Adds placeholders for a tensor that stays as it is.
void add_unchanged(const ModelFile& file, const std::string& name, ModelContents& contents) {
  if (!file.has_parts(name)) {
    contents.tensors[name] = placeholder(file.shapes().at(name), file.tensor_type(name));
    return;
  }
  CompressedWeight weight = file.read_weight(name);
  for (const Part& part : kParts) {
    at::Tensor& tensor = weight.*part.tensor;
    if (tensor.defined()) tensor = placeholder(tensor.sizes(), tensor.scalar_type());
  }
  (file.is_compressed(name) ? contents.weights : contents.sparse_tensors)[name] = weight;
}

}  // namespace

SmashReport preview_checkpoint(const std::filesystem::path& input, const SmashConfig& config,
                               const ProgressCallback& progress) {
  FileWeights source(input);
  SmashReport report = inspect(source.file());
  compress(source, config, report, nullptr, progress);
  return report;
}

CheckpointResult smash_checkpoint(const std::filesystem::path& input,
                                  const std::filesystem::path& output, const SmashConfig& config,
                                  const ProgressCallback& progress) {
  const SmashConfig effective = with_default_algorithm(config);
  const CountedCall counted("smash", {{kConfigAttachment, effective.to_json().dump()}});
  refuse_to_replace(input, output);
  FileWeights source(input);
  const ModelFile& file = source.file();
  SmashReport report = inspect(file);
  WeightSpool spool(output);
  const std::vector<bool> compressed = compress(source, config, report, &spool, progress);

  ModelContents contents{
      .aliases = file.aliases(), .resized = file.resized(), .attachments = file.attachments()};
  for (size_t i = 0; i < compressed.size(); ++i) {
    WeightReport& weight = report.weights[i];
    if (compressed[i]) {
      describe(contents.weights[weight.name] = spool.outline(weight.name), weight);
    } else {
      spool.remove(weight.name);
      add_unchanged(file, weight.name, contents);
    }
  }
  for (auto& [name, text] : attachments_of(effective, report))
    contents.attachments[name] = std::move(text);
  Safetensors result = to_safetensors(contents);
  result.metadata.merge(file.foreign_metadata());
  result.write(output, [&](const std::string& tensor, const Emit& emit) {
    spool.contains(tensor) ? spool.stream(tensor, emit) : file.reader().stream(tensor, emit);
  });
  return summarize(output, std::move(report));
}

}  // namespace torchsmash
