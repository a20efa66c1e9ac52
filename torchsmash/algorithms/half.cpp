#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/base/text.h"
#include "torchsmash/weights/format/sparse_encoding.h"

namespace torchsmash {
namespace {

void apply_half(WeightWork& work, const Half& options) {
  const at::ScalarType type = options.dtype == Half::Type::kFloat16 ? at::kHalf : at::kBFloat16;
  const at::Tensor values = work.matrix().to(type);
  if (values.isfinite().all().item<bool>()) {
    work.weight = float_weight(values);
  } else {
    append(work.remark,
           type == at::kHalf ? "too large for f16; dtype=bf16 holds more" : "too large for bf16");
  }
}

}  // namespace

void Half::declare(OptionList& list) {
  list.add("dtype", dtype, "f16 has more precision, bf16 more range", {.words = {"f16", "bf16"}});
}

Algorithm half_algorithm() {
  return {.name = Half::kName,
          .summary = "Stores weights as 16-bit floats; inputs and outputs keep their type.",
          .stage = Stage::kQuantize,
          .options = options_of<Half>(),
          .apply = apply_half};
}

}  // namespace torchsmash
