#include "torchsmash/algorithms/rounding_options.h"

#include "torchsmash/fail.h"

namespace torchsmash {
namespace {

using nlohmann::json;

Grid grid_of(const json& options) {
  if (!options.contains("offset") || options.at("offset").get<bool>()) return Grid::kOffset;
  if (options.at("format") == "q4_0") return Grid::kGgmlQ4;
  if (options.at("format") == "q8_0") return Grid::kGgmlQ8;
  if (options.at("codebook") == "nf4") return Grid::kNf4;
  if (options.at("codebook") == "iq4_nl") return Grid::kIq4Nl;
  return options.at("symmetric").get<bool>() ? Grid::kSymmetric : Grid::kZeroPoint;
}

}  // namespace

std::vector<Option> size_options(int bits, int64_t group_size) {
  return {
      {"bits", bits, "bits in a code", {}, 2, 8},
      {"group_size", group_size, "weights that share a scale", {"row"}, 1, INT64_MAX},
      {"activations", "int8", "int8 rounds inputs at run time, for speed", {"int8", "float"}},
      {"head_bits", 8, "bits for a language model's output layer", {}, 2, 8},
  };
}

std::vector<Option> rounding_options(const std::vector<Option>& own, int bits) {
  std::vector<Option> options = size_options(bits);
  options.insert(options.begin() + 2,
                 {
                     {"symmetric", true, "false adds a zero point to each group"},
                     {"offset", false, "true adds a float offset to each group"},
                     {"codebook", "none", "uneven levels for 4 bits", {"none", "nf4", "iq4_nl"}},
                     {"format", "none", "a ggml format", {"none", "q4_0", "q8_0"}},
                 });
  options.insert(options.end(), own.begin(), own.end());
  return options;
}

void imply_rounding(json& options) {
  const auto settle = [&](const char* cause, const json& implied) {
    const std::string given =
        options[cause].is_string() ? options[cause].get<std::string>() : options[cause].dump();
    for (const auto& [key, value] : implied.items()) {
      if (options.contains(key) && options[key] != value)
        fail("{}={} means {}={}, not {}", cause, given, key, value.dump(), options[key].dump());
      options[key] = value;
    }
  };
  if (const std::string format = options.value("format", "none"); format != "none") {
    settle("format", {{"bits", format == "q4_0" ? 4 : 8},
                      {"group_size", 32},
                      {"symmetric", true},
                      {"offset", false},
                      {"codebook", "none"}});
  } else if (options.value("codebook", "none") != "none") {
    settle("codebook", {{"bits", 4}, {"symmetric", true}, {"offset", false}});
  } else if (options.value("offset", false)) {
    settle("offset", {{"symmetric", false}});
  }
}

Rounding rounding_of(const json& options) {
  const json& size = options.at("group_size");
  return {{.grid = grid_of(options),
           .bits = options.at("bits").get<int>(),
           .group_size = size == "row" ? Rtn::kWholeRow : size.get<int64_t>()},
          options.at("activations") == "float" ? Activations::kFloat : Activations::kInt8};
}

}  // namespace torchsmash
