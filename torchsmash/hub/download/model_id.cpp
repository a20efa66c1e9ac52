#include "torchsmash/hub/download/model_id.h"

#include <algorithm>

namespace torchsmash::hub {
namespace {

constexpr size_t kNone = std::string_view::npos;

bool is_word_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
}

/// Ids can hold dots (`Qwen2.5-0.5B`), so only well-known endings count.
bool has_file_extension(std::string_view name) {
  constexpr std::string_view kExtensions[] = {".safetensors", ".pt",   ".pth",  ".bin", ".ckpt",
                                              ".gguf",        ".onnx", ".json", ".txt", ".zip"};
  return std::ranges::any_of(kExtensions, [&](auto ending) { return name.ends_with(ending); });
}

}  // namespace

std::optional<ModelId> parse_model_id(std::string_view source) {
  const size_t at = source.find('@');
  const std::string_view repository = source.substr(0, at);
  const std::string_view revision = at == kNone ? "main" : source.substr(at + 1);
  const size_t slash = repository.find('/');
  if (!is_plain_name(repository.substr(0, slash))) return std::nullopt;
  if (slash != kNone && !is_plain_name(repository.substr(slash + 1))) return std::nullopt;
  if (has_file_extension(repository) || !stays_inside(revision)) return std::nullopt;
  return ModelId{std::string(repository), std::string(revision)};
}

bool stays_inside(std::string_view path) {
  if (std::ranges::any_of(path, [](unsigned char c) { return c < ' ' || c == '\\'; })) return false;
  while (true) {
    const size_t slash = path.find('/');
    const std::string_view name = path.substr(0, slash);
    if (name.empty() || name == "." || name == "..") return false;
    if (slash == kNone) return true;
    path.remove_prefix(slash + 1);
  }
}

bool is_commit(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == kNone;
}

bool is_plain_name(std::string_view text) {
  constexpr size_t kLongest = 96;
  if (text.empty() || text.size() > kLongest) return false;
  if (!is_word_character(text.front()) || !is_word_character(text.back())) return false;
  // The cache joins owner and name with "--".
  if (text.find("--") != kNone || text.find("..") != kNone) return false;
  return std::ranges::all_of(text,
                             [](char c) { return is_word_character(c) || c == '-' || c == '.'; });
}

}  // namespace torchsmash::hub
