#include "torchsmash/algorithms/algorithm.h"
#include "torchsmash/algorithms/options.h"
#include "torchsmash/io/text.h"
#include "torchsmash/model/selection.h"
#include "torchsmash/weights/sparse_encoding.h"

namespace torchsmash {
namespace {

void narrow(WeightWork& work, const nlohmann::json& options) {
  const at::ScalarType type = options.at("dtype") == "f16" ? at::kHalf : at::kBFloat16;
  const at::Tensor values = work.matrix().to(type);
  if (values.isfinite().all().item<bool>()) {
    work.weight = float_weight(values);
  } else {
    append(work.remark,
           type == at::kHalf ? "too large for f16; dtype=bf16 holds more" : "too large for bf16");
  }
}

}  // namespace

nlohmann::json Half::to_json() const {
  nlohmann::json options = {{"target_modules", targets_json(target_modules)}};
  if (dtype == Type::kBFloat16) options["dtype"] = "bf16";
  return options;
}

Algorithm half_algorithm() {
  return {.name = Half::kName,
          .summary = "Stores weights as 16-bit floats; inputs and outputs keep their type.",
          .options = {{"dtype", "f16", "f16 is more exact, bf16 reaches further", {"f16", "bf16"}}},
          .apply = narrow};
}

}  // namespace torchsmash
