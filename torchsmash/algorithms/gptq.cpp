#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/code_writer.h"
#include "torchsmash/algorithms/common/error_feedback.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/algorithms/common/quantizer_options.h"

namespace torchsmash {
namespace {

void imply_gptq(nlohmann::json& options) {
  imply_quantization(options);
  imply_feedback(options);
}

void apply_gptq(WeightWork& work, const Gptq& options) {
  constexpr std::string_view kFallback = "it got plain rounding";
  const auto inverse = invert_hessian(work, *options.damping, options.act_order, kFallback);
  if (inverse && feed_back_errors(work, *inverse, {}, kFallback)) return;
  const QuantScheme& format = work.quantization->format;
  // An embedding has no inputs, and all its errors count equally.
  work.weight = work.inputs ? quantize_rtn(work.matrix(), format)
                            : quantize_with_clipping(work.matrix(), format);
}

}  // namespace

void Gptq::declare(OptionList& list) {
  declare_format(list, *this);
  list.add("act_order", act_order, "quantizes the columns with the largest activations first");
  declare_feedback(list, *this);
}

Algorithm gptq_algorithm() {
  return {.name = Gptq::kName,
          .summary =
              "Quantizes column by column, and compensates each error through the inverse Hessian.",
          .stage = Stage::kQuantize,
          .options = options_of<Gptq>(),
          .imply = imply_gptq,
          .needs = feedback_needs<Gptq>,
          .is_loss_aware = is_loss_aware<Gptq>,
          .quantization = quantization_of<Gptq>,
          .apply = apply_gptq};
}

}  // namespace torchsmash
