#include "torchsmash/smash/inspect.h"

#include "torchsmash/model/backend.h"
#include "torchsmash/model/working_copy.h"
#include "torchsmash/pipeline/pending_model.h"
#include "torchsmash/pipeline/weight_report.h"
#include "torchsmash/smash/file_weights.h"
#include "torchsmash/torchscript/torch_archive.h"

namespace torchsmash {

SmashReport inspect(const std::filesystem::path& path) {
  const std::optional<Model> program = open_program(path);
  return program ? inspect(*program) : inspect(ModelFile(open_tensors(path)));
}

SmashReport inspect(const Model& model) {
  const WorkingCopy working(model);
  SmashReport report = PendingModel(working.model(), find_layers(working.model())).report;
  for (WeightReport& weight : report.weights) {
    if (weight.role != Role::kOther) weight.skipped.clear();
  }
  report.warnings = model.warnings();
  report.fused_ops = model.backend().fused_ops();
  return report;
}

SmashReport inspect(const ModelFile& file) {
  SmashReport report;
  for (const auto& [name, shape] : file.shapes()) {
    WeightReport weight{.name = name, .shape = shape};
    for (const auto& [alias, target] : file.aliases()) {
      if (target == name) weight.tied.push_back(alias);
    }
    if (file.is_compressed(name)) {
      describe(file.read_weight(name), weight);
    } else if (file.has_parts(name)) {
      describe_sparse_tensor(file.read_weight(name), weight);
    } else {
      describe(file.tensor_type(name), weight);
    }
    weight.original_bytes = file.is_compressed(name) ? weight.bytes : weight.resident_bytes;
    report.weights.push_back(std::move(weight));
  }
  restore_weight_records(file.attachments(), report);
  for (WeightReport& weight : report.weights) {
    if (!file.has_parts(weight.name))
      weight.zeros.reset();  // It has changed since its record was written.
  }
  return report;
}

}  // namespace torchsmash
