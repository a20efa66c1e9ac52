#include "torchsmash/algorithms/code_writer.h"
#include "torchsmash/algorithms/error_feedback.h"
#include "torchsmash/algorithms/rounding_options.h"

namespace torchsmash {
namespace {

using nlohmann::json;

void quantize(WeightWork& work, const json& options) {
  constexpr std::string_view kFallback = "it got plain rounding";
  const auto inverse = invert_hessian(work, options.at("damping").get<double>(),
                                      options.at("act_order").get<bool>(), kFallback);
  if (inverse && feed_back_errors(work, *inverse, {}, kFallback)) return;
  const CodeFormat& format = work.rounding->format;
  // A table has no inputs, and all its errors count alike.
  work.weight = work.inputs ? round_plainly(work.matrix(), format)
                            : round_with_clipping(work.matrix(), format);
}

}  // namespace

json Gptq::to_json() const {
  json options = rounding_json(*this);
  if (!act_order) options["act_order"] = false;
  set_if_given(options, "damping", damping);
  if (drift) options["drift"] = true;
  return options;
}

Algorithm gptq_algorithm() {
  std::vector<Option> own = feedback_options();
  own.insert(own.begin(), {"act_order", true, "rounds the columns with the largest inputs first"});
  return {.name = Gptq::kName,
          .summary = "Rounds a column at a time, and lets the others make up for its error.",
          .options = rounding_options(own),
          .imply = imply_rounding,
          .needs = feedback_needs,
          .rounding = rounding_of,
          .apply = quantize};
}

}  // namespace torchsmash
