#include "torchsmash/algorithms/code_writer.h"
#include "torchsmash/algorithms/rounding_options.h"

namespace torchsmash {
namespace {

void round(WeightWork& work, const nlohmann::json& options) {
  const CodeFormat& format = work.rounding->format;
  work.weight = options.at("clip").get<bool>()
                    ? round_with_clipping(work.matrix(), format, work.importance)
                    : round_plainly(work.matrix(), format);
}

}  // namespace

nlohmann::json Rtn::to_json() const {
  nlohmann::json options = rounding_json(*this);
  if (clip) options["clip"] = true;
  return options;
}

Algorithm rtn_algorithm() {
  return {.name = Rtn::kName,
          .summary = "Rounds each weight to the nearest level of its group; needs no data.",
          .options = rounding_options({{"clip", false, "searches for each group's best range"}}),
          .imply = imply_rounding,
          .rounding = rounding_of,
          .apply = round};
}

}  // namespace torchsmash
