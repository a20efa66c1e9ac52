#include "torchsmash/hub/export/gguf_file.h"

#include <array>
#include <concepts>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"

namespace torchsmash::hub {
namespace {

constexpr int64_t kAlignment = 32;

int64_t padding_after(int64_t bytes) { return (kAlignment - bytes % kAlignment) % kAlignment; }

/// Serializes in the host's byte order, which is little-endian on all supported machines.
class Header {
 public:
  template <typename Number>
    requires std::is_arithmetic_v<Number>
  void put(Number number) {
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
  }

  void put(const std::string& text) {
    put<uint64_t>(text.size());
    bytes_ += text;
  }

  template <typename Item>
  void put(const std::vector<Item>& items) {
    put<uint32_t>(std::same_as<Item, int32_t> ? 5 : std::same_as<Item, float> ? 6 : 8);
    put<uint64_t>(items.size());
    for (const Item& item : items) put(item);
  }

  void put_value(const GgufFile::Value& value) {
    constexpr std::array<uint32_t, 7> kTypeIds = {4, 6, 7, 8, 9, 9, 9};
    put(kTypeIds.at(value.index()));
    std::visit([this](const auto& held) { this->put(held); }, value);
  }

  std::string padded() const {
    return bytes_ + std::string(padding_after(std::ssize(bytes_)), '\0');
  }

 private:
  std::string bytes_ = "GGUF";
};

}  // namespace

void GgufFile::write(const std::filesystem::path& path, const ProgressCallback& progress) const {
  Header header;
  header.put<uint32_t>(3);
  header.put<uint64_t>(tensors.size());
  header.put<uint64_t>(metadata.size());
  for (const auto& [key, value] : metadata) {
    header.put(key);
    header.put_value(value);
  }
  Progress done{.stage = "Exporting"};
  for (const Tensor& tensor : tensors) {
    header.put(tensor.name);
    header.put(static_cast<uint32_t>(tensor.shape.size()));
    for (size_t axis = tensor.shape.size(); axis-- > 0;) header.put(tensor.shape[axis]);
    header.put(tensor.type.id);
    header.put(done.total);
    done.total += tensor.bytes() + padding_after(tensor.bytes());
  }
  OutputFile out(path);
  const std::string start = header.padded();
  out.write(std::as_bytes(std::span(start)));
  constexpr std::array<std::byte, kAlignment> kZeros = {};
  for (const Tensor& tensor : tensors) {
    const at::Tensor values = tensor.read().contiguous();
    if (std::cmp_not_equal(values.nbytes(), tensor.bytes()))
      fail("'{}' changed while it was exported", tensor.name);
    out.write({static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()});
    out.write(std::span(kZeros).first(padding_after(tensor.bytes())));
    done.done += tensor.bytes() + padding_after(tensor.bytes());
    if (progress) progress(done);
  }
  out.commit();
}

}  // namespace torchsmash::hub
