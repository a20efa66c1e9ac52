#include "torchsmash/algorithms/common/quantizer_options.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/weights/format/trellis.h"

namespace torchsmash {

void imply_quantization(nlohmann::json& options) {
  const auto settle = [&](const char* cause, const nlohmann::json& implied) {
    const std::string given = as_typed(options[cause]);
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
  } else if (options.value("codebook", "none") == "trellis") {
    settle("codebook", {{"symmetric", true}, {"offset", false}});
    options.emplace("group_size", "row");
    check_trellis_bits(options.value("bits", 4));
  } else if (options.value("codebook", "none") != "none") {
    settle("codebook", {{"bits", 4}, {"symmetric", true}, {"offset", false}});
  } else if (options.value("offset", false)) {
    settle("offset", {{"symmetric", false}});
  }
}

}  // namespace torchsmash
