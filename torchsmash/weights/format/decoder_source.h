#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

/// Writes TorchScript statements, one a line, that compute a weight with stock ops and leave it in
/// `w`.
class DecoderSource {
 public:
  // In TorchScript's own source a type is a number.
  static constexpr int kFloat = static_cast<int>(at::kFloat);
  static constexpr int kLong = static_cast<int>(at::kLong);

  /// The statements read each part from the attribute `prefix` + its name.
  DecoderSource(const CompressedWeight& weight, const std::string& prefix);

  const std::string& text() const { return source_; }

  // These are for `Codec::emit`.

  template <typename... Args>
  void line(fmt::format_string<Args...> text, Args&&... args) {
    source_ += fmt::format(text, std::forward<Args>(args)...) + '\n';
  }

  std::string part(const char* name) const { return part_ + name; }

  /// Sets `to` to the `count` codes in each row of the bytes `from`, as floats.
  void unpack(std::string_view to, const std::string& from, int bits, int64_t count);

  /// Applies an in-place op, such as "mul_", to `w` and a part that has a value for each group.
  void apply_by_group(const char* op, const char* name) {
    line("w = w.{}({}.to({}).unsqueeze(2))", op, part(name), kFloat);
  }

 private:
  /// Sets `to` to the codes that start at the bits `at` of the flat bytes `from`.
  void extract(std::string_view to, std::string_view from, int bits);
  void spread_by_bitmask();
  void spread_by_positions();

  /// Emits the dequantization of the codes, during which rows are padded to whole groups.
  void decode();
  void fold_transform();

  const CompressedWeight& weight_;
  int64_t rows_;
  int64_t columns_;
  std::string part_;
  std::string source_;
};

}  // namespace torchsmash
