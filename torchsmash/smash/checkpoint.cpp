#include "torchsmash/smash/checkpoint.h"

#include "torchsmash/fail.h"
#include "torchsmash/smash/algorithm_table.h"
#include "torchsmash/smash/compressor.h"
#include "torchsmash/smash/file_weights.h"
#include "torchsmash/smash/plan.h"
#include "torchsmash/smash/weight_spool.h"
#include "torchsmash/weights/repacking.h"

namespace torchsmash {
namespace {

bool is_computable(at::ScalarType type) {
  return at::isFloatingType(type) && c10::elementSize(type) > 1;
}

/// Nothing but its name and shape says what a tensor is for, unless an earlier plan does.
Usage usage_of(const ModelFile& file, const WeightReport& weight) {
  if (!is_computable(file.tensor_type(weight.name)))
    return {.remark = "not floats of 16 bits or more"};
  if (weight.shape.size() < 2) return {.remark = "not a matrix"};
  if (weight.elements() == 0) return {.remark = "empty"};
  if (weight.name.ends_with("bias")) return {.remark = "a bias"};
  if (weight.role != Role::kOther)
    return {.role = weight.role, .fusable = weight.kernel != kDenseKernel};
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

/// Updates `report`, which starts as that of the file, and returns which weights were compressed.
std::vector<bool> compress(FileWeights& source, const SmashConfig& config, SmashReport& report,
                           WeightSpool* spool, const ProgressCallback& progress) {
  if (!config.data().empty()) fail("a checkpoint has no forward to run, so it takes no data");
  for (const SmashConfig::Step& step : config.steps()) {
    if (find_algorithm(step.algorithm).rewrite != nullptr)
      fail("{} rewrites TorchScript's graphs, and a checkpoint has none", step.algorithm);
  }
  const ModelFile& file = source.file();
  std::vector<Layer> layers(report.weights.size());
  std::vector<WeightRows> weights(layers.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    WeightReport& weight = report.weights[i];
    layers[i].names = weight.tied;
    layers[i].names.insert(layers[i].names.begin(), weight.name);
    layers[i].is_parameter = true;
    layers[i].usage = usage_of(file, weight);
    weight.role = layers[i].usage.role;
    const bool is_open =
        weight.role != Role::kOther &&
        (!file.has_parts(weight.name) || layout_of(file.read_weight(weight.name)).is_squeezed());
    if (is_open) weights[i] = with_checks(source.rows_of(weight.name, weight.role));
    if (!weight.algorithm.empty()) continue;
    weight.skipped = is_open                           ? "not in target_modules"
                     : file.is_compressed(weight.name) ? "packed already"
                                                       : layers[i].usage.remark;
  }
  Compressor compressor(config, layers, weights);
  for (size_t i = 0; i < layers.size(); ++i) {
    const std::string& name = layers[i].name();
    const bool is_parameter = name.ends_with("weight") || name.ends_with("bias");
    if (compressor.takes(i) || !is_parameter || file.has_parts(name) ||
        !is_computable(file.tensor_type(name)))
      continue;
    file.reader().stream(name, [&](const at::Tensor& values) {
      check_values(name, values, /*must_be_finite=*/false);
    });
  }
  const auto sink = [&](size_t i, int64_t first, const CompressedWeight& piece) {
    if (spool != nullptr) spool->add(weights[i], first, piece);
  };
  return compressor.run(report, sink, progress);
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
  compress(source, with_default_algorithm(config), report, nullptr, progress);
  return report;
}

CheckpointResult smash_checkpoint(const std::filesystem::path& input,
                                  const std::filesystem::path& output, const SmashConfig& config,
                                  const ProgressCallback& progress) {
  refuse_to_replace(input, output);
  FileWeights source(input);
  const ModelFile& file = source.file();
  const SmashConfig effective = with_default_algorithm(config);
  SmashReport report = inspect(file);
  WeightSpool spool(output);
  const std::vector<bool> compressed = compress(source, effective, report, &spool, progress);

  ModelContents contents{.aliases = file.aliases(), .attachments = file.attachments()};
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
