#include "torchsmash/smash/file_weights.h"

#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {

const PackedWeight& FileWeights::packed(const std::string& name) {
  if (held_ == nullptr || held_name_ != name) {
    held_.reset();
    held_ = std::make_unique<PackedWeight>(file_.read_weight(name));
    held_name_ = name;
  }
  return *held_;
}

WeightRows FileWeights::rows_of(const std::string& name, Role role) {
  WeightRows rows{
      .name = name, .shape = file_.shapes().at(name), .is_pruned = file_.has_parts(name)};
  if (file_.has_parts(name)) {
    rows.axes = file_.axes(name);
    rows.read = [this, name](int64_t begin, int64_t end) {
      return packed(name).decode({begin, end}, file_.tensor_type(name));
    };
  } else {
    rows.axes = role == Role::kEmbedding ? embedding_axes(rows.shape)
                                         : matrix_axes(std::ssize(rows.shape), 0);
    rows.read = [this, whole = rows](int64_t begin, int64_t end) {
      std::vector<int64_t> shape = whole.shape;
      shape[whole.axes[0]] = end - begin;
      const at::Tensor values =
          file_.reader().read(whole.name, begin * whole.columns(), (end - begin) * whole.columns());
      return to_matrix(values.view(shape), whole.axes);
    };
  }
  rows.rows_at_once = std::max<int64_t>(1, kStreamedElements / rows.columns());
  // Whole panels, so that the pieces' sizes in memory add up to the weight's.
  if (rows.rows_at_once > kernels::kPanelRows)
    rows.rows_at_once -= rows.rows_at_once % kernels::kPanelRows;
  return rows;
}

CheckpointResult summarize(const std::filesystem::path& written, SmashReport report) {
  return {.path = written,
          .sparsity = report.sparsity(),
          .format = report.format(),
          .tensors = std::ssize(report.weights),
          .file_bytes = static_cast<int64_t>(std::filesystem::file_size(written)),
          .report = std::move(report)};
}

}  // namespace torchsmash
