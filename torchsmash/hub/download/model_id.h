#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace torchsmash::hub {

/// Identifies a model on the hub. Neither part can escape a folder when it is used in a path.
struct ModelId {
  std::string repository;  ///< `name` or `owner/name`.
  std::string revision;    ///< A branch, tag or commit.
};

/// Returns nothing if `source` breaks the hub's naming rules or looks like a file name.
std::optional<ModelId> parse_model_id(std::string_view source);

/// Returns whether `path` is relative and has only ordinary names, so that it stays in its folder.
bool stays_inside(std::string_view path);

/// Returns whether `text` is a full commit hash: 40 lower-case hexadecimal digits.
bool is_commit(std::string_view text);

/// Returns whether `text` is a valid owner or model name, which is also a safe file name.
bool is_plain_name(std::string_view text);

}  // namespace torchsmash::hub
