// In a file, a compressed weight is a buffer for each of its parts, and stock ATen nodes that
// compute it under its old name. A manifest says how to undo that.
#pragma once

#include "torchsmash/base/text.h"
#include "torchsmash/graph/graph.h"
#include "torchsmash/pt2/document.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash::pt2 {

/// Programs that share a weight must go through the same object, which stores it once.
class WeightStorer {
 public:
  /// Replaces the packed weights of `document`, whose lowered form is `graph`. Returns its entry in
  /// the manifest, or null if it needs none.
  json store(Document& document, const Graph& graph);

 private:
  std::map<const PackedWeight*, CompressedWeight> unpacked_;
};

/// Undoes `WeightStorer`, together with `restore_graph`. A manifest's `entry` may be null.
class WeightRestorer {
 public:
  /// Takes the parts out of the document's tensors, and packs them. It does not read the program.
  std::vector<at::Tensor> restore_weights(Document& document, const json& entry,
                                          c10::Device device);

 private:
  at::Tensor restore_weight(Document& document, const json& weight, c10::Device device);

  /// By their first part, which the reader keeps alive.
  std::map<const c10::TensorImpl*, at::Tensor> weights_;
};

/// Returns the members of a program that only its decoders need, for a manifest's `entry`.
SkipsMember decoder_metas(const json& entry);

/// Puts the results of `restore_weights` in the place of their decoders. The program must have been
/// parsed without `decoder_metas`.
void restore_graph(Document& document, const json& entry, c10::ArrayRef<at::Tensor> weights);

/// The names of a decoder's values.
struct DecoderNames {
  std::string part_prefix;  ///< It is followed by the name of a part.
  std::string own_prefix;   ///< It is followed by a number.
  std::string result;       ///< Its meta must exist.
};

/// Appends nodes that compute `weight` in the dtype and layout of `like`, and adds their metas.
void add_decoder_nodes(const CompressedWeight& weight, const at::Tensor& like,
                       const DecoderNames& names, json::array_t& nodes, json& metas);

}  // namespace torchsmash::pt2
