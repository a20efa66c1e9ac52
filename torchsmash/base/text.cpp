#include "torchsmash/base/text.h"

#include <unistd.h>
#include <utf8.h>

#include <fnmatch.h>
#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstring>

#include "torchsmash/base/edit_distance.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"

namespace torchsmash {
namespace {

bool is_utf16(std::string_view bytes) {
  return bytes.starts_with("\xFE\xFF") || bytes.starts_with("\xFF\xFE");
}

/// `bytes` start with a byte order mark.
std::string from_utf16(std::string_view bytes, const std::filesystem::path& path) {
  if (bytes.size() % 2 != 0) fail("'{}' is UTF-16 text that was cut short", path.string());
  std::u16string units(bytes.size() / 2, 0);
  std::memcpy(units.data(), bytes.data(), bytes.size());
  if (units[0] != u'\uFEFF') ::swab(bytes.data(), units.data(), std::ssize(bytes));
  try {
    return utf8::utf16to8(units);
  } catch (const utf8::exception&) {
    fail("'{}' is damaged UTF-16 text; save it as UTF-8", path.string());
  }
}

void refuse_binary(std::string_view text, const std::filesystem::path& path) {
  if (text.find('\0') != text.npos) fail("'{}' is binary data, not text", path.string());
}

template <typename Number>
std::optional<Number> parse_whole(std::string_view text) {
  Number number{};
  const char* const end = std::to_address(text.end());
  if (std::from_chars(std::to_address(text.begin()), end, number) != std::from_chars_result{end})
    return std::nullopt;
  return number;
}

/// Builds a value in one pass, and refuses deep nesting before memory is spent on it.
class JsonBuilder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  static nlohmann::json parse(std::string_view text, std::string_view what, bool keys_may_repeat,
                              const SkipsMember& skips = nullptr) {
    nlohmann::json root;
    JsonBuilder builder(root, what, keys_may_repeat, skips);
    nlohmann::json::sax_parse(text, &builder, nlohmann::json::input_format_t::json, /*strict=*/true,
                              /*ignore_comments=*/true);
    return root;
  }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t&) override { return add(value); }
  bool string(string_t& value) override { return add(value); }
  bool binary(binary_t& value) override { return add(value); }
  bool start_array(size_t) override { return open(nlohmann::json::value_t::array); }
  bool start_object(size_t) override { return open(nlohmann::json::value_t::object); }
  bool end_array() override { return end_object(); }

  bool end_object() override {
    if (skipped_levels_ > 0) {
      --skipped_levels_;
    } else {
      open_.pop_back();
    }
    return true;
  }

  bool key(string_t& name) override {
    if (skipped_levels_ > 0) return true;
    skips_value_ = skips_ && skips_(open_.size(), name);
    if (skips_value_) return true;
    const auto [member, is_new] =
        open_.back()->get_ref<nlohmann::json::object_t&>().try_emplace(name);
    if (!is_new && !keys_may_repeat_) fail("{}: the key {:?} is given twice", what_, name);
    slot_ = &member->second;
    return true;
  }

  bool parse_error(size_t, const std::string&, const nlohmann::json::exception& error) override {
    const std::string_view message = first_line(error);
    constexpr size_t kLongest = 200;  // The message quotes a token, which can be a whole file.
    fail("{} is not valid JSON: {}", what_,
         valid_utf8(std::string(message.substr(message.find("] ") + 2, kLongest))));
  }

 private:
  JsonBuilder(nlohmann::json& root, std::string_view what, bool keys_may_repeat,
              const SkipsMember& skips)
      : slot_(&root), what_(what), keys_may_repeat_(keys_may_repeat), skips_(skips) {}

  bool skips_next() { return skipped_levels_ > 0 || std::exchange(skips_value_, false); }

  bool add(nlohmann::json value) {
    if (skips_next()) return true;
    if (!open_.empty() && open_.back()->is_array()) slot_ = &open_.back()->emplace_back();
    *slot_ = std::move(value);
    return true;
  }

  bool open(nlohmann::json::value_t kind) {
    if (skips_next()) {
      ++skipped_levels_;
      return true;
    }
    if (open_.size() == kDeepestJson)
      fail("{} is nested more than {} levels deep", what_, kDeepestJson);
    add(kind);
    open_.push_back(slot_);
    return true;
  }

  nlohmann::json* slot_;  ///< The root, or the latest member or element.
  std::vector<nlohmann::json*> open_;
  std::string_view what_;
  bool keys_may_repeat_;
  const SkipsMember& skips_;
  bool skips_value_ = false;
  size_t skipped_levels_ = 0;  ///< The arrays and objects that are open within a skipped member.
};

/// The columns that fmt takes `text` to fill, which show in the padding that it adds.
size_t display_width(const std::string& text) {
  return 2 * text.size() - fmt::formatted_size("{:{}}", text, text.size());
}

}  // namespace

std::string read_text_file(const std::filesystem::path& path) {
  if (std::error_code absent; std::filesystem::is_regular_file(path, absent)) {
    constexpr int64_t kStartBytes = 1 << 16;  // A large binary file is refused before it is read.
    if (const std::string start = read_file(path, kStartBytes); !is_utf16(start))
      refuse_binary(start, path);
  }
  std::string text = read_file(path);
  if (is_utf16(text)) text = from_utf16(text, path);
  std::string clean;
  clean.reserve(text.size());
  for (size_t i = text.starts_with("\xEF\xBB\xBF") ? 3 : 0; i < text.size(); ++i) {
    if (text[i] == '\r' && text[i + 1] == '\n') continue;
    clean += text[i] == '\r' ? '\n' : text[i];
  }
  refuse_binary(clean, path);
  if (const auto offset = find_invalid_utf8(clean)) {
    fail("'{}' is not UTF-8 text, from line {} on; save it as UTF-8", path.string(),
         1 + std::ranges::count(std::string_view(clean).substr(0, *offset), '\n'));
  }
  return clean;
}

std::optional<size_t> find_invalid_utf8(std::string_view text) {
  const auto found = utf8::find_invalid(text.begin(), text.end());
  return found == text.end() ? std::nullopt : std::optional<size_t>(found - text.begin());
}

nlohmann::json parse_json(std::string_view text, std::string_view what, const SkipsMember& skips) {
  return JsonBuilder::parse(text, what, /*keys_may_repeat=*/true, skips);
}

void read_json_file(const std::filesystem::path& path,
                    const std::function<void(const nlohmann::json&)>& take) {
  const std::string name = fmt::format("'{}'", path.string());
  const nlohmann::json content =
      JsonBuilder::parse(read_text_file(path), name, /*keys_may_repeat=*/false);
  try {
    take(content);
  } catch (const Error& error) {
    fail("{}: {}", name, error.what());
  }
}

nlohmann::json parse_scalar(std::string_view text) {
  text = trim(text);
  if (text == "true" || text == "false") return text == "true";
  if (const auto whole = parse_whole<int64_t>(text)) return *whole;
  const auto real = parse_whole<double>(text);
  return real && std::isfinite(*real) ? nlohmann::json(*real) : nlohmann::json();
}

std::string shown(const nlohmann::json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string as_typed(const nlohmann::json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

std::string valid_utf8(const std::string& text) { return utf8::replace_invalid(text); }

std::string_view trim(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::string normalized(std::string_view name) {
  std::string lower(trim(name));
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

std::string nearest(std::string_view name, const std::vector<std::string>& candidates) {
  // A name that holds a candidate, or is part of one, is closer than its edits suggest.
  const auto distance = [name](std::string_view candidate) {
    const bool apart = candidate.find(name) == name.npos && name.find(candidate) == name.npos;
    return std::pair(apart, edit_distance<std::string_view>(name, candidate));
  };
  return *std::ranges::min_element(candidates, {}, distance);
}

void fail_unknown(std::string_view what, std::string_view name,
                  const std::vector<std::string>& valid) {
  fail("unknown {} {:?}; did you mean \"{}\"? Valid: {}", what, name, nearest(name, valid),
       fmt::join(valid, ", "));
}

std::string first_of(const std::vector<std::string>& names) {
  return names.size() == 1 ? fmt::format("'{}'", names[0])
                           : fmt::format("'{}' and {} more", names[0], names.size() - 1);
}

void append(std::string& remarks, const std::string& remark) {
  remarks += remarks.empty() || remark.empty() ? remark : "; " + remark;
}

std::string format_bytes(int64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  double value = static_cast<double>(bytes) / 1000;
  for (const char* unit : {"kB", "MB"}) {
    if (value < 1000) return fmt::format("{:.1f} {}", value, unit);
    value /= 1000;
  }
  return fmt::format("{:.2f} GB", value);
}

std::string format_table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], display_width(row[i]));
  }
  std::string table;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) line += fmt::format("{:{}}  ", row[i], widths[i]);
    std::ranges::replace_if(line, [](unsigned char c) { return std::iscntrl(c) != 0; }, '?');
    table += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return table;
}

bool matches_glob(const std::string& glob, const std::string& path) {
  return ::fnmatch(glob.c_str(), path.c_str(), FNM_NOESCAPE) == 0;
}

std::string cause_of(const std::exception& error) {
  const std::string_view text = trim(error.what());
  // The interpreter puts the cause after its tracebacks; all others put it first.
  const size_t last = text.rfind("\nRuntimeError: ");
  const std::string_view from = last == std::string_view::npos ? text : text.substr(last + 15);
  return std::string(from.substr(0, from.find('\n')));
}

}  // namespace torchsmash
