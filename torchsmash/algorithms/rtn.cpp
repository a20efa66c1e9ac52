#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/code_writer.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/algorithms/common/quantizer_options.h"

namespace torchsmash {
namespace {

void apply_rtn(WeightWork& work, const Rtn& options) {
  const QuantScheme& format = work.quantization->format;
  // A trellis always searches for its scales, and so do the plain codes that stand in for one.
  const bool clips = options.clip || options.codebook == Rtn::Codebook::kTrellis;
  work.weight = clips ? quantize_with_clipping(work.matrix(), format, work.importance)
                      : quantize_rtn(work.matrix(), format);
}

}  // namespace

void Rtn::declare(OptionList& list) {
  declare_format(list, *this);
  list.add("clip", clip, "searches for each group's best clipping range");
}

Algorithm rtn_algorithm() {
  return {.name = Rtn::kName,
          .summary = "Round-to-nearest quantization with a scale for each group; needs no data.",
          .stage = Stage::kQuantize,
          .options = options_of<Rtn>(),
          .imply = imply_quantization,
          .quantization = quantization_of<Rtn>,
          .apply = apply_rtn};
}

}  // namespace torchsmash
