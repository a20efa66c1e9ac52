// Safetensors, our manifest, and the kernels on any weight that passes for valid.
#include <ATen/ATen.h>

#include "kernels/cpu/panels.h"
#include "tests/fuzz/harness.h"
#include "torchsmash/base/text.h"
#include "torchsmash/io/model_file.h"
#include "torchsmash/weights/format/stored_rows.h"
#include "torchsmash/weights/format/trellis.h"
#include "torchsmash/weights/packed/packed_weight.h"

namespace torchsmash::fuzz {
namespace {

using nlohmann::json;

constexpr int64_t kMaxElements = 1 << 16;

void use(const CompressedWeight& weight) {
  // Two thin factors can stand for a large matrix.
  if (weight.rows() * weight.columns() > kMaxElements) return;
  weight.format();
  require(weight.dequantize().sizes() == weight.shape, "dequantizing gives another shape");
  const PackedWeight packed(weight);
  for (const int64_t inputs : {1, 9})
    packed.multiply(at::ones({inputs, weight.columns()}), {0, weight.rows()}, {});
  packed.dequantize();
  packed.unpack();
}

void whole_file(const std::string& bytes) {
  const ModelFile file{SafetensorsReader(std::as_bytes(std::span(bytes)))};
  file.attachments();
  for (const auto& [name, shape] : file.shapes()) {
    file.tensor_type(name);
    if (file.has_parts(name)) {
      use(file.read_weight(name));
    } else {
      file.read_tensor(name);
    }
  }
}

/// A line with the manifest, a line with the header, and the data. The header's length is set, and
/// the data is padded to the last offset.
void framed_file(const std::string& text) {
  const auto [manifest, rest] = split_line(text);
  auto [line, data] = split_line(rest);
  json header = parse_json(line, "the header");
  if (!header.is_object()) return;
  size_t end = 0;
  for (const json& entry : header) {
    const auto offsets = entry.find("data_offsets");
    if (offsets == entry.end()) continue;
    for (const json& offset : *offsets) {
      if (offset.is_number_unsigned()) end = std::max(end, offset.get<size_t>());
    }
  }
  data.resize(std::min<size_t>(end, kMaxElements), '\x21');
  header["__metadata__"] = {{"torchsmash", manifest}};
  line = shown(header);
  const uint64_t length = line.size();
  whole_file(std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + line + data);
}

/// Hands out the input's bytes, again and again.
class Bytes {
 public:
  explicit Bytes(const std::string& bytes) : bytes_(bytes) {}

  int below(int limit) { return static_cast<uint8_t>(bytes_[next_++ % bytes_.size()]) % limit; }

  /// Floats are finite, and not zero.
  at::Tensor tensor(at::IntArrayRef shape, at::ScalarType type) {
    const at::Tensor raw = at::empty(shape, at::kByte);
    std::generate_n(raw.data_ptr<uint8_t>(), raw.numel(), [this] { return below(256); });
    return type == at::kByte ? raw : ((raw - 127.5) / 64).to(type);
  }

 private:
  const std::string& bytes_;
  size_t next_ = 0;
};

void add_codes(Bytes& bytes, CompressedWeight& weight) {
  weight.group_size = std::min<int64_t>(weight.columns(), 1 + bytes.below(256));
  const int64_t groups = kernels::divide_up(weight.columns(), weight.group_size);
  const at::ScalarType type = bytes.below(2) == 0 ? at::kHalf : at::kFloat;
  const int grid = bytes.below(5);
  weight.scales = bytes.tensor({weight.rows(), groups}, type);
  if (grid == 1)
    weight.zero_points = bytes.tensor({weight.rows(), (groups * weight.bits + 7) / 8}, at::kByte);
  if (grid == 2) weight.offsets = bytes.tensor({weight.rows(), groups}, type);
  if (grid == 3) weight.codebook = bytes.tensor({16}, at::kFloat);
  if (grid == 4) {
    // The sums of two entries reach both ends of the levels' range.
    const int half = kernels::trellis_center(weight.bits) / 2;
    const at::Tensor raw = bytes.tensor({2, kernels::trellis_entries(weight.bits)}, at::kByte);
    weight.codebook = raw.to(at::kFloat).remainder(2 * half) - half;
    weight.codebook[1].add_(raw[1].eq(UINT8_MAX));
    weight.codec = kTrellisCodec;
  }
}

/// The bytes choose a format and fill its parts, whose shapes always fit.
void built_weight(const std::string& input) {
  if (input.empty()) return;
  Bytes bytes(input);
  const int64_t rows = 1 + bytes.below(256) * 5 / 4;  // Beyond one run of a trellis.
  const int64_t columns = 1 + bytes.below(256);
  constexpr int kBits[] = {2, 3, 4, 5, 6, 7, 8, 16, 32};
  CompressedWeight weight{.shape = {rows, columns}, .axes = {0, 1}, .bits = kBits[bytes.below(9)]};
  const int options = bytes.below(256);
  const auto has = [&](int bit) { return (options >> bit & 1) != 0; };
  if (has(0)) weight.activations = Activations::kFloat;
  if (weight.bits <= 8) add_codes(bytes, weight);
  if (has(1)) weight.input_thresholds = bytes.tensor({columns}, at::kFloat);
  if (has(2)) weight.input_scales = bytes.tensor({columns}, at::kHalf);
  if (has(3)) weight.rotation = int64_t{2} << bytes.below(6);
  if (has(4)) weight.input_range = {2 + bytes.below(7), 0.25F, bytes.below(4)};
  if (has(5)) weight.output_bias = bytes.tensor({rows}, at::kFloat);
  if (has(6)) {
    weight.bitmask = bytes.tensor({rows, (columns + 7) / 8}, at::kByte);
  } else if (has(7)) {
    constexpr int kPairs[] = {0x4, 0x8, 0xC, 0x9, 0xD, 0xE};  // Two rising places of two bits.
    weight.pattern = {2, 4};
    weight.positions = at::empty({rows, (columns + 7) / 8}, at::kByte);
    std::generate_n(weight.positions.data_ptr<uint8_t>(), weight.positions.numel(), [&] {
      const int pairs = bytes.below(36);
      return kPairs[pairs / 6] * 16 + kPairs[pairs % 6];
    });
  }
  const at::ScalarType type = weight.bits <= 8    ? at::kByte
                              : weight.bits == 16 ? at::kHalf
                                                  : at::kFloat;
  const int size = std::max(1, weight.bits / 8);
  weight.values = has(6) || has(7)
                      ? bytes.tensor({StoredRows(weight).value_bytes() / size}, type)
                      : bytes.tensor({rows, (columns * weight.bits + 7) / 8 / size}, type);
  weight.validate();
  use(weight);
}

}  // namespace
}  // namespace torchsmash::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace torchsmash::fuzz;
  return run(data, size, {whole_file, framed_file, built_weight});
}
