#include "torchsmash/algorithms/algorithm.h"
#include "torchsmash/algorithms/options.h"
#include "torchsmash/fail.h"
#include "torchsmash/model/selection.h"
#include "torchsmash/weights/rounding.h"

namespace torchsmash {
namespace {

using nlohmann::json;

void imply(json& options) {
  const auto settle = [&](const char* cause, const json& implied) {
    for (const auto& [key, value] : implied.items()) {
      if (options.contains(key) && options[key] != value) {
        fail("rtn: {}={} means {}={}, not {}", cause, options[cause].get<std::string>(), key,
             value.dump(), options[key].dump());
      }
      options[key] = value;
    }
  };
  if (const std::string format = options.value("format", "none"); format != "none") {
    settle("format", {{"bits", format == "q4_0" ? 4 : 8},
                      {"group_size", 32},
                      {"symmetric", true},
                      {"codebook", "none"}});
  } else if (options.value("codebook", "none") != "none") {
    settle("codebook", {{"bits", 4}, {"symmetric", true}});
  }
}

Grid grid_of(const json& options) {
  if (options.at("format") == "q4_0") return Grid::kGgmlQ4;
  if (options.at("format") == "q8_0") return Grid::kGgmlQ8;
  if (options.at("codebook") == "nf4") return Grid::kNf4;
  if (options.at("codebook") == "iq4_nl") return Grid::kIq4Nl;
  return options.at("symmetric").get<bool>() ? Grid::kSymmetric : Grid::kZeroPoint;
}

Outcome round(const WeightInput& input, const json& options) {
  const json& size = options.at("group_size");
  const CodeFormat format = {.grid = grid_of(options),
                             .bits = options.at("bits").get<int>(),
                             .group_size = size == "row" ? Rtn::kWholeRow : size.get<int64_t>()};
  Outcome outcome{round_to_nearest(input.matrix, {0, 1}, format)};
  if (options.at("activations") == "float") outcome.weight->activations = Activations::kFloat;
  if (options.at("format") != "none" && outcome.weight->scales.scalar_type() != at::kHalf) {
    outcome.remark = "has f32 scales, since they are too large for f16";
  }
  return outcome;
}

/// An error in the output layer reaches the logits undamped, and its inputs have huge outliers:
/// at 4 bits it multiplies GPT-2's perplexity many times over.
Outcome compress(const WeightInput& input, const json& options) {
  if (!input.is_default_head) return round(input, options);
  if (options.at("format") != "none") {
    Outcome outcome = round(input, options);
    if (outcome.weight->bits < 8) outcome.advice = kHeadAdvice;
    return outcome;
  }
  json careful = options;
  careful.update({{"bits", 8}, {"codebook", "none"}, {"activations", "float"}});
  Outcome outcome = round(input, careful);
  if (careful != options)
    outcome.advice = "kept finer, as the output layer; `include` overrides that";
  return outcome;
}

}  // namespace

json Rtn::to_json() const {
  json options = {{"target_modules", targets_json(target_modules)}};
  if (bits) options["bits"] = *bits;
  if (group_size)
    options["group_size"] = *group_size == kWholeRow ? json("row") : json(*group_size);
  if (!symmetric) options["symmetric"] = false;
  if (codebook != Codebook::kNone)
    options["codebook"] = codebook == Codebook::kNf4 ? "nf4" : "iq4_nl";
  if (format != Format::kNone) options["format"] = format == Format::kQ4_0 ? "q4_0" : "q8_0";
  if (activations == Activations::kFloat) options["activations"] = "float";
  return options;
}

Algorithm rtn_algorithm() {
  return {.name = Rtn::kName,
          .summary = "Rounds each weight to the nearest level of its group; needs no data.",
          .options =
              {
                  {"bits", 4, "bits in a code", {}, 2, 8},
                  {"group_size", 32, "weights that share a scale", {"row"}, 1, INT64_MAX},
                  {"symmetric", true, "false adds a zero point to each group"},
                  {"codebook", "none", "uneven levels for 4 bits", {"none", "nf4", "iq4_nl"}},
                  {"format", "none", "a ggml format, bit for bit", {"none", "q4_0", "q8_0"}},
                  {"activations",
                   "int8",
                   "int8 rounds inputs at run time, for speed",
                   {"int8", "float"}},
              },
          .imply = imply,
          .compress = compress};
}

}  // namespace torchsmash
