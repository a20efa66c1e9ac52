#pragma once

#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace torchsmash {

/// Takes a JSON object that has a string under "text". `place` names its line, for errors.
using TakeRecord = std::function<void(const nlohmann::json& record, const std::string& place)>;

/// Returns a file's plain text, or gives each of its JSON lines to `take` and returns nothing.
/// Other structured data is refused, since its markup would be scored as prose.
std::optional<std::string> read_text_or_records(const std::filesystem::path& path,
                                                const TakeRecord& take);

}  // namespace torchsmash
