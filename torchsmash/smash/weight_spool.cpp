#include "torchsmash/smash/weight_spool.h"

namespace torchsmash {

void WeightSpool::add(const WeightRows& weight, int64_t first, const CompressedWeight& piece) {
  if (first == 0) {
    remove(weight.name);
    outlines_[weight.name] = piece;
  }
  CompressedWeight& outline = outlines_.at(weight.name);
  outline.shape = weight.shape;
  outline.axes = weight.axes;
  for (const Part& part : kParts) {
    // What is the same for all rows is small enough to stay in the outline.
    if (!(piece.*part.tensor).defined() || !part.runs_along_rows) continue;
    const at::Tensor values = (piece.*part.tensor).contiguous();
    const int64_t offset =
        scratch_.append({static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()});
    pieces_[part.of(weight.name)].push_back({offset, values.numel(), values.scalar_type()});

    // One piece with f32 scales gives them to all.
    at::Tensor& whole = outline.*part.tensor;
    std::vector<int64_t> shape = values.sizes().vec();
    if (first > 0) shape[0] += whole.size(0);
    whole = placeholder(shape, at::promote_types(whole.scalar_type(), values.scalar_type()));
  }
}

void WeightSpool::remove(const std::string& name) {
  outlines_.erase(name);
  for (const Part& part : kParts) pieces_.erase(part.of(name));
}

void WeightSpool::stream(const std::string& tensor, const Emit& emit) const {
  for (const Piece& piece : pieces_.at(tensor)) {
    const at::Tensor values = at::empty({piece.elements}, piece.type);
    scratch_.read(piece.offset, {static_cast<std::byte*>(values.data_ptr()), values.nbytes()});
    emit(values);
  }
}

}  // namespace torchsmash
