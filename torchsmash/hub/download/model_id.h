#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace torchsmash::hub {

/// A model on the hub. Neither part can lead out of a folder when it is used in a path.
struct ModelId {
  std::string repository;  ///< `name` or `owner/name`.
  std::string revision;    ///< A branch, tag or commit.
};

/// Nothing when `source` breaks the hub's naming rules or reads like the name of a file.
std::optional<ModelId> parse_model_id(std::string_view source);

/// Whether `path` is relative and made of ordinary names alone, so that it stays in its folder.
bool stays_inside(std::string_view path);

/// Whether `text` is a full commit hash: 40 lower-case hexadecimal digits.
bool is_commit(std::string_view text);

/// Whether `text` is a valid owner or model name. It is then a safe file name too.
bool is_plain_name(std::string_view text);

}  // namespace torchsmash::hub
