#include "torchsmash/smash/checkpoint.h"

#include <array>
#include "torchsmash/base/counted_call.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/config/recipe.h"
#include "torchsmash/pipeline/pipeline.h"
#include "torchsmash/pipeline/safeguards.h"
#include "torchsmash/pipeline/weight_report.h"
#include "torchsmash/smash/file_weights.h"
#include "torchsmash/smash/weight_spool.h"

namespace torchsmash {
namespace {

bool is_computable(at::ScalarType type) {
  return at::isFloatingType(type) && c10::elementSize(type) > 1;
}

/// Returns whether the weight of the tensor's module is integers or 8-bit floats. The tensor then
/// helps to dequantize it.
bool accompanies_codes(const ModelFile& file, const std::string& name) {
  const std::string weight = name.substr(0, name.rfind('.') + 1) + "weight";
  return file.shapes().contains(weight) && !is_computable(file.tensor_type(weight));
}

/// Only its name and shape say what a tensor is for, unless the file has a record of it.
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
            .groups = weight.role == Role::kConvolution ? 0 : 1};
  if (!weight.skipped.empty()) return {.remark = weight.skipped};
  const bool is_embedding = weight.shape[0] == 1 && !weight.name.ends_with("weight");
  return {.role = is_embedding               ? Role::kEmbedding
                  : weight.shape.size() == 2 ? Role::kLinear
                                             : Role::kConvolution,
          .remark = is_embedding ? "taken as a table" : "taken as [out, in]"};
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

void check_recipe(const Recipe& recipe) {
  if (!recipe.config.data().empty())
    fail("a checkpoint has no forward to run, so it takes no data");
  if (const SmashConfig::Step* step = calibrated_step(recipe.config))
    fail("{} needs to run the model on data, and a checkpoint has no forward", step->algorithm);
  if (recipe.passes.empty()) return;
  const PassStep& step = recipe.passes.front();
  fail("{} {}, and a checkpoint has none", step.algorithm->name,
       step.pass().phase == Phase::kRewrite ? "rewrites a model's graph"
                                            : "needs the model's forward");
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
std::vector<bool> compress_file(FileWeights& source, const Recipe& recipe, SmashReport& report,
                                WeightSpool* spool, const ProgressCallback& progress) {
  check_recipe(recipe);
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
  if (recipe.is_default) add_safeguards(layers, weights, DataKind::kNone);

  const auto sink = [&](const WeightSlot& slot, int64_t first, const CompressedWeight& piece) {
    if (spool != nullptr) spool->add(slot.rows, first, piece);
  };
  Pipeline pipeline(recipe.config, layers, std::move(weights), report, sink, progress);
  for (const WeightSlot& slot : pipeline.slots()) {
    if (slot.jobs.empty()) check_copied(file, slot.layer.name());
  }
  pipeline.compress_without_data();
  pipeline.finish();
  pipeline.check_any_compressed();
  std::vector<bool> compressed(layers.size());
  for (const WeightSlot& slot : pipeline.slots()) compressed[slot.index] = slot.is_compressed;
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
  compress_file(source, Recipe(config), report, nullptr, progress);
  return report;
}

CheckpointResult smash_checkpoint(const std::filesystem::path& input,
                                  const std::filesystem::path& output, const SmashConfig& config,
                                  const ProgressCallback& progress) {
  const Recipe recipe(config);
  const CountedCall counted("smash", {{kConfigAttachment, recipe.config.to_json().dump()}});
  refuse_to_replace(input, output);
  FileWeights source(input);
  const ModelFile& file = source.file();
  SmashReport report = inspect(file);
  WeightSpool spool(output);
  const std::vector<bool> compressed = compress_file(source, recipe, report, &spool, progress);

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
  for (auto& [name, text] : attachments_of(recipe.config, report))
    contents.attachments[name] = std::move(text);
  Safetensors result = to_safetensors(contents);
  result.metadata.merge(file.foreign_metadata());
  result.write(output, [&](const std::string& tensor, const Emit& emit) {
    spool.contains(tensor) ? spool.stream(tensor, emit) : file.reader().stream(tensor, emit);
  });
  return summarize(output, std::move(report));
}

}  // namespace torchsmash
