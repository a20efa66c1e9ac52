#include "torchsmash/io/text.h"

#include <gmock/gmock.h>

#include "tests/support/expect.h"

namespace torchsmash::testing {
namespace {

using namespace std::string_view_literals;

std::string read_back(std::string_view bytes) {
  const TemporaryFolder folder;
  write_file(folder / "text", bytes);
  return read_text_file(folder / "text");
}

TEST(Text, EveryWayOfSavingGivesTheSameText) {
  for (const std::string_view bytes :
       {"é\na\n"sv, "\xEF\xBB\xBFé\r\na\r\n"sv, "é\ra\r"sv, "\xFF\xFE\xE9\0\r\0\n\0a\0\n\0"sv,
        "\xFE\xFF\0\xE9\0\n\0a\0\n"sv}) {
    EXPECT_EQ(read_back(bytes), "é\na\n");
  }
  EXPECT_EQ(read_back("\xFF\xFE\x2D\x4E\x3D\xD8\x00\xDE"sv), "中😀");
}

TEST(Text, OtherBytesAreRefused) {
  EXPECT_THAT(error_of([] { read_back("one\ncaf\xE9 au lait"); }),
              ::testing::HasSubstr("not UTF-8 text, from line 2"));
  EXPECT_THAT(error_of([] { read_back("a\0b"sv); }), ::testing::HasSubstr("binary"));
}

TEST(Text, TablesAlignAndHoldNoControlCharacters) {
  EXPECT_EQ(format_table({{"é", "b"}, {"c\033d", "e"}}), "é    b\nc?d  e\n");
}

}  // namespace
}  // namespace torchsmash::testing
