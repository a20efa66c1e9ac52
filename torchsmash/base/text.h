// Text and JSON as people write them.
#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace torchsmash {

/// A text file as UTF-8 with "\n" line ends, also if it has a byte order mark, is UTF-16 or has
/// Windows line ends. Anything else that is not UTF-8 is refused.
std::string read_text_file(const std::filesystem::path& path);

/// The offset of the first byte that is not part of a well-formed UTF-8 character.
std::optional<size_t> find_invalid_utf8(std::string_view text);

/// Copying or printing JSON recurses, so a deeper value could overflow the stack.
inline constexpr size_t kDeepestJson = 64;

/// `what` names the text in errors. As in Python, the last of two equal keys counts.
nlohmann::json parse_json(std::string_view text, std::string_view what);

/// For a file that people edit, in which no key may repeat. The errors of `take` get its name.
void read_json_file(const std::filesystem::path& path,
                    const std::function<void(const nlohmann::json&)>& take);

/// A decimal number, "true" or "false"; or else null.
nlohmann::json parse_scalar(std::string_view text);

/// As JSON on one line, with U+FFFD for bytes that are not UTF-8.
std::string shown(const nlohmann::json& value);

/// With U+FFFD in the place of any bytes that are not UTF-8, as a path may hold.
std::string valid_utf8(const std::string& text);

/// Without surrounding blanks.
std::string_view trim(std::string_view text);

/// Trimmed and in lower case, which is how names of algorithms, options and metrics are compared.
std::string normalized(std::string_view name);

/// The candidate that the fewest edits turn `name` into. There must be at least one.
std::string nearest(std::string_view name, const std::vector<std::string>& candidates);

/// Throws "unknown `what` 'name'", with the nearest valid name and the list of all.
[[noreturn]] void fail_unknown(std::string_view what, std::string_view name,
                               const std::vector<std::string>& valid);

/// Such as "'a' and 2 more". There must be at least one.
std::string first_of(const std::vector<std::string>& names);

/// Adds a remark to a list of them. Either may be empty.
void append(std::string& remarks, const std::string& remark);

/// Such as "76.1 MB", in powers of 1000.
std::string format_bytes(int64_t bytes);

/// Lines of aligned columns. Control characters in cells, which may come from a file, become '?'.
std::string format_table(const std::vector<std::vector<std::string>>& rows);

bool matches_glob(const std::string& glob, const std::string& path);

/// The line of an error from LibTorch or TorchScript that names its cause.
std::string cause_of(const std::exception& error);

}  // namespace torchsmash
