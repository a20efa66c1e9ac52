#include "torchsmash/data/text_file.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/base/text.h"
#include "torchsmash/data/data_module.h"

namespace torchsmash {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRemedy = R"(give plain text, or JSON lines such as {"text": "..."})";

void refuse_columnar(const fs::path& path) {
  if (std::error_code absent; !fs::is_regular_file(path, absent)) return;
  const std::string start = read_file(path, 6);
  if (start.starts_with("PAR1")) fail("'{}' is a Parquet file; {}", path.string(), kRemedy);
  if (start == "ARROW1" || path.extension() == ".arrow")
    fail("'{}' is an Arrow file; {}", path.string(), kRemedy);
}

nlohmann::json record_in(std::string_view line, const std::string& place) {
  nlohmann::json record = parse_json(line, place);
  if (!record.is_object())
    fail("{} is a JSON {}, not an object; {}", place, record.type_name(), kRemedy);
  if (!record.contains("text")) {
    std::vector<std::string> keys;
    for (const auto& item : record.items()) keys.push_back(item.key());
    fail("{} has no field \"text\", only {}; {}", place, keys, kRemedy);
  }
  if (!record["text"].is_string())
    fail("{}: the field \"text\" is a JSON {}, not a string", place, record["text"].type_name());
  return record;
}

void read_records(std::string_view lines, const fs::path& path, const TakeRecord& take) {
  for (int64_t number = 1; !lines.empty(); ++number) {
    const std::string_view line = lines.substr(0, lines.find('\n'));
    lines.remove_prefix(std::min(lines.size(), line.size() + 1));
    if (trim(line).empty()) continue;
    const std::string place = fmt::format("line {} of '{}'", number, path.string());
    take(record_in(line, place), place);
  }
}

}  // namespace

std::optional<std::string> read_text_or_records(const fs::path& path, const TakeRecord& take) {
  refuse_columnar(path);
  std::string text = read_text_file(path);
  const std::string extension = normalized(path.extension().string());
  const std::string_view content = trim(text);
  const std::string_view first_line = content.substr(0, content.find('\n'));
  if (extension == ".jsonl" || extension == ".ndjson" ||
      (first_line.starts_with('{') && nlohmann::json::accept(first_line))) {
    read_records(text, path, take);
    return std::nullopt;
  }
  if (extension == ".json" ||
      ((content.starts_with('[') || content.starts_with('{')) && nlohmann::json::accept(content)))
    fail("'{}' is one JSON document; {}", path.string(), kRemedy);
  return text;
}

DataModule DataModule::from_text_file(const fs::path& path, const Tokenizer& tokenizer,
                                      const TextOptions& options) {
  std::string joined;
  const auto plain =
      read_text_or_records(path, [&](const nlohmann::json& record, const std::string&) {
        joined.append(joined.empty() ? "" : "\n\n").append(record["text"].get<std::string>());
      });
  return from_text(plain ? *plain : joined, tokenizer, options);
}

}  // namespace torchsmash
