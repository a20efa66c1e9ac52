// `eval --profile`.
#pragma once

#include <nlohmann/json.hpp>

#include "torchsmash/model/model.h"

namespace torchsmash::cli {

/// Returns each op's calls and milliseconds in one call of the model, as a mean over a second or
/// more. The row "(between ops)" holds the rest of the call's time.
nlohmann::json profile_of(const Model& model, const std::vector<at::Tensor>& inputs);

std::string profile_table(const nlohmann::json& profile);

}  // namespace torchsmash::cli
