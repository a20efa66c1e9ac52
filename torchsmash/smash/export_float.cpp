#include <algorithm>
#include <cctype>

#include "torchsmash/base/fail.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/runtime/module_tensors.h"
#include "torchsmash/smash/checkpoint.h"
#include "torchsmash/smash/file_weights.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

/// Input scales and a rotation are folded into the values. The other parts cannot be.
void check_expressible(const std::string& name, const PackedWeight& weight) {
  if (weight.is_linear()) return;
  fail("'{}' has {}, which plain float weights cannot express", name,
       weight.transform().thresholds.defined() ? "input thresholds"
       : weight.transform().range.bits > 0     ? "a fixed input range"
                                               : "a corrected bias");
}

std::map<std::string, std::string> metadata_of(const ModelFile& file, const SmashReport& report) {
  std::map<std::string, std::string> metadata = file.foreign_metadata();
  // The safetensors package records tied names in the same way, and transformers wants a format.
  metadata.insert(file.aliases().begin(), file.aliases().end());
  metadata.emplace("format", "pt");
  const bool is_quantized = std::ranges::any_of(report.weights, [&](const WeightReport& weight) {
    return file.is_compressed(weight.name) && file.has_codes(weight.name);
  });
  std::string format = report.format();
  std::ranges::transform(format, format.begin(), [](unsigned char c) { return std::toupper(c); });
  metadata["quantization"] = is_quantized ? format : "none";
  metadata["sparsity"] = fmt::format("{:.4f}", report.sparsity());
  return metadata;
}

void stream_values(const WeightRows& weight, const Emit& emit) {
  // Rows follow each other in the file only if no long axis comes before theirs.
  const bool is_by_rows =
      c10::multiply_integers(at::IntArrayRef(weight.shape).slice(0, weight.axes[0])) == 1;
  weight.for_each_row_block(is_by_rows ? 1 : weight.rows(), [&](int64_t, const at::Tensor& rows) {
    std::vector<int64_t> shape = weight.shape;
    shape[weight.axes[0]] = rows.size(0);
    emit(from_matrix(rows, shape, weight.axes));
  });
}

CheckpointResult export_program(const Model& model, const std::filesystem::path& output) {
  SmashReport report = inspect(model);
  for (const ModuleTensor& entry : tensors_of(model)) {
    if (is_packed(entry.tensor()))
      check_expressible(entry.name(), *source_of(entry.tensor())->packed);
    for (const at::Tensor& holder : entry.holders) unpack(holder);
  }
  model.backend().save(output, model.attachments(), Flavor::kPortable, /*is_export=*/true);
  return summarize(output, std::move(report));
}

}  // namespace

CheckpointResult export_float(const std::filesystem::path& input,
                              const std::filesystem::path& output,
                              const ProgressCallback& progress) {
  refuse_to_replace(input, output);
  if (const std::optional<Model> program = open_program(input))
    return export_program(*program, output);
  FileWeights source(input);
  const ModelFile& file = source.file();
  if (!file.is_ours())
    fail("{} is a plain checkpoint already; export takes a file from smash", file.name());
  SmashReport report = inspect(file);
  Safetensors result{.metadata = metadata_of(file, report)};
  Progress done{.stage = "Exporting"};
  for (const WeightReport& weight : report.weights) {
    const at::ScalarType type = file.tensor_type(weight.name);
    result.tensors[weight.name] =
        placeholder(weight.shape, at::isFloatingType(type) ? at::kFloat : type);
    done.total += weight.elements();
  }
  result.write(output, [&](const std::string& name, const Emit& emit) {
    const Emit counted = [&](const at::Tensor& values) {
      emit(values);
      done.done += values.numel();
      if (progress) progress(done);
    };
    if (file.has_parts(name)) check_expressible(name, source.packed(name));
    file.has_parts(name) ? stream_values(source.rows_of(name), counted)
                         : file.reader().stream(name, counted);
  });
  return summarize(output, std::move(report));
}

}  // namespace torchsmash
