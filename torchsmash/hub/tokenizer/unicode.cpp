#include "torchsmash/hub/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace torchsmash::hub {
namespace {

struct Range {
  char32_t first;
  char32_t last;
};

// Characters from Unicode 10 to 17 that combine or compose. `tokenizers` does not know them, so it
// leaves them alone and moves nothing across them. Some ranges span inert characters as well.
constexpr Range kAfterUnicode9[] = {
    {0x07FD, 0x07FD},   {0x0897, 0x089F},   {0x08CA, 0x08D3},   {0x09FE, 0x09FE},
    {0x0C3C, 0x0C3C},   {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x1715, 0x1715},
    {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0x105C0, 0x105FF},
    {0x10D00, 0x10FFF}, {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x11380, 0x113FF},
    {0x1145E, 0x1145E}, {0x11800, 0x11AFF}, {0x11D00, 0x11FFF}, {0x16100, 0x1613F},
    {0x16D40, 0x16D7F}, {0x16FF0, 0x16FF1}, {0x1E030, 0x1E7FF}};

bool is_after_unicode_9(char32_t c) {
  const auto* range = std::ranges::lower_bound(kAfterUnicode9, c, {}, &Range::last);
  return range != std::end(kAfterUnicode9) && range->first <= c;
}

bool is_space(char32_t c) {
  if ((c >= '\t' && c <= '\r') || c == 0x85) return true;
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(c));
  return category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
         category == UTF8PROC_CATEGORY_ZP;
}

void append_character(int32_t code_point, std::string& out) {
  std::array<uint8_t, 4> bytes = {};
  out.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(code_point, bytes.data()));
}

void append_decomposed(char32_t c, std::vector<int32_t>& out) {
  std::array<int32_t, 4> parts = {};  // No canonical decomposition is longer.
  const auto count = utf8proc_decompose_char(static_cast<int32_t>(c), parts.data(),
                                             std::ssize(parts), UTF8PROC_DECOMPOSE, nullptr);
  out.insert(out.end(), parts.begin(), parts.begin() + count);
}

/// Orders, composes and empties `pending`.
void flush_composed(std::vector<int32_t>& pending, std::string& out) {
  // utf8proc's own ordering takes quadratic time on a long run of marks.
  const auto rank = [](int32_t c) { return utf8proc_get_property(c)->combining_class; };
  const auto is_starter = [&](int32_t c) { return rank(c) == 0; };
  for (auto end = pending.begin(); end != pending.end();) {
    const auto begin = std::find_if_not(end, pending.end(), is_starter);
    end = std::find_if(begin, pending.end(), is_starter);
    std::ranges::stable_sort(begin, end, {}, rank);
  }
  constexpr auto kCompose = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  pending.resize(utf8proc_normalize_utf32(pending.data(), std::ssize(pending), kCompose));
  for (const int32_t c : pending) append_character(c, out);
  pending.clear();
}

}  // namespace

char32_t pop_character(std::string_view& text) {
  int32_t code_point = 0;
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  text.remove_prefix(utf8proc_iterate(bytes, std::ssize(text), &code_point));
  return code_point;
}

size_t leading_space(std::string_view text) {
  size_t length = 0;
  for (std::string_view rest = text; !rest.empty() && is_space(pop_character(rest));) {
    length = text.size() - rest.size();
  }
  return length;
}

size_t trailing_space(std::string_view text) {
  size_t end = text.size();
  while (end > 0) {
    size_t start = end - 1;
    while ((text[start] & 0xC0) == 0x80) --start;
    std::string_view last = text.substr(start);
    if (!is_space(pop_character(last))) break;
    end = start;
  }
  return text.size() - end;
}

std::string to_nfc(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  std::vector<int32_t> pending;
  while (!text.empty()) {
    const char32_t c = pop_character(text);
    if (is_after_unicode_9(c)) {
      flush_composed(pending, out);
      append_character(static_cast<int32_t>(c), out);
      continue;
    }
    // ASCII never joins what comes before it, and flushing there keeps the buffer small.
    if (c < 0x80) flush_composed(pending, out);
    append_decomposed(c, pending);
  }
  flush_composed(pending, out);
  return out;
}

}  // namespace torchsmash::hub
