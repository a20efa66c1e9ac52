// Helpers for human-written text and JSON.
#pragma once

#include <nlohmann/json.hpp>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace torchsmash {

/// Reads a text file as UTF-8 with "\n" line endings. It converts UTF-16 and Windows line endings,
/// drops a byte order mark, and rejects anything else that is not UTF-8.
std::string read_text_file(const std::filesystem::path& path);

/// The offset of the first byte that is not part of a well-formed UTF-8 character.
std::optional<size_t> find_invalid_utf8(std::string_view text);

/// Copying or printing JSON recurses, so a deeper value could overflow the stack.
inline constexpr size_t kDeepestJson = 64;

/// Chooses the members that parsing leaves out. The root's members have a depth of 1.
using SkipsMember = std::function<bool(size_t depth, const std::string& key)>;

/// Parses JSON; `what` names the text in errors. As in Python, the last of two duplicate keys wins.
nlohmann::json parse_json(std::string_view text, std::string_view what,
                          const SkipsMember& skips = nullptr);

/// Reads a hand-edited JSON file, in which duplicate keys are an error. Errors from `take` are
/// prefixed with the file's name.
void read_json_file(const std::filesystem::path& path,
                    const std::function<void(const nlohmann::json&)>& take);

/// Parses a decimal number, "true" or "false". Returns null for any other text.
nlohmann::json parse_scalar(std::string_view text);

/// Formats a value as one line of JSON, with U+FFFD for bytes that are not UTF-8.
std::string shown(const nlohmann::json& value);

/// Spells an option's value as a user types it, which is without quotes for a string.
std::string as_typed(const nlohmann::json& value);

/// Replaces bytes that are not UTF-8, which a path may contain, with U+FFFD.
std::string valid_utf8(const std::string& text);

/// Removes leading and trailing whitespace.
std::string_view trim(std::string_view text);

/// Trims and lowercases a name. Algorithms, options and metrics are compared in this form.
std::string normalized(std::string_view name);

/// Lists what `name`, which may be a pointer to a member, gives for each of `items`.
template <typename Items, typename Name>
std::vector<std::string> names_of(const Items& items, Name name) {
  std::vector<std::string> names(items.size());
  std::ranges::transform(items, names.begin(), name);
  return names;
}

/// Returns the candidate with the smallest edit distance to `name`. There must be at least one.
std::string nearest(std::string_view name, const std::vector<std::string>& candidates);

/// Throws "unknown `what` 'name'", with the nearest valid name and the list of all.
[[noreturn]] void fail_unknown(std::string_view what, std::string_view name,
                               const std::vector<std::string>& valid);

/// Abbreviates a non-empty list of names, as in "'a' and 2 more".
std::string first_of(const std::vector<std::string>& names);

/// Adds a remark to a list of them. Either may be empty.
void append(std::string& remarks, const std::string& remark);

/// Formats a size in powers of 1000, as in "76.1 MB".
std::string format_bytes(int64_t bytes);

/// Formats rows as aligned columns. Control characters in cells, which may come from a file, become
/// '?'.
std::string format_table(const std::vector<std::vector<std::string>>& rows);

bool matches_glob(const std::string& glob, const std::string& path);

/// The line of an error from LibTorch or TorchScript that names its cause.
std::string cause_of(const std::exception& error);

}  // namespace torchsmash
