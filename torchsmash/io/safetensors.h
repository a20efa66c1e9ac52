// The safetensors container: a little-endian 64-bit length, that much JSON, then the tensors'
// bytes.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "torchsmash/base/files.h"

namespace torchsmash {

/// Receives the next chunk of a tensor's elements, in any shape.
using Emit = std::function<void(const at::Tensor&)>;

/// The chunk size, in elements, for tensors that are streamed.
inline constexpr int64_t kStreamedElements = 1 << 20;

/// The limit on the number of tensors, in every kind of file.
inline constexpr int64_t kMaxTensors = 1'000'000;

/// Returns a meta tensor, which has a shape and a type but no values.
at::Tensor placeholder(at::IntArrayRef shape, at::ScalarType type);

struct Safetensors {
  std::map<std::string, at::Tensor> tensors;
  std::map<std::string, std::string> metadata;

  /// The size of the file that `write` makes.
  int64_t file_bytes() const;

  /// Streams the values of the named placeholder. They are converted to its type.
  using Produce = std::function<void(const std::string&, const Emit&)>;
  void write(const std::filesystem::path& path, const Produce& produce = {}) const;
  /// Serializes the file into memory.
  std::string to_bytes() const;
};

/// Checks the whole header on opening, and reads tensors one at a time.
class SafetensorsReader {
 public:
  struct Entry {
    at::ScalarType type = at::kFloat;
    std::vector<int64_t> shape;
    int64_t begin = 0;  ///< Relative to the end of the header.
    int64_t end = 0;
  };

  explicit SafetensorsReader(const std::filesystem::path& path);

  /// `bytes` must outlive the reader, but not the tensors read.
  explicit SafetensorsReader(std::span<const std::byte> bytes);

  /// The tensors of another kind of file, which `fetch` reads whole.
  struct Foreign {
    std::map<std::string, Entry> entries;  ///< Without offsets.
    std::map<std::string, std::string> aliases;
    std::function<at::Tensor(const std::string&)> fetch;
  };
  SafetensorsReader(const std::filesystem::path& path, Foreign tensors);

  /// Further names of tied tensors, which only other kinds of file have.
  const std::map<std::string, std::string>& aliases() const { return foreign_.aliases; }

  /// The quoted path, for messages.
  const std::string& name() const { return name_; }
  int64_t size() const { return file_ != nullptr ? file_->size() : std::ssize(memory_); }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  at::Tensor read(const std::string& tensor) const;

  /// Reads `count` elements of the flattened tensor, starting at `first`.
  at::Tensor read(const std::string& tensor, int64_t first, int64_t count) const;

  /// Returns a memory-mapped tensor, which takes no memory of its own. A tensor that is misaligned
  /// in the file is read instead.
  at::Tensor map(const std::string& tensor) const;
  /// Emits all elements in chunks.
  void stream(const std::string& tensor, const Emit& emit) const;

 private:
  void read_bytes(int64_t offset, void* out, int64_t count) const;
  std::string read_header();
  void parse_header();
  void check_coverage() const;

  std::string name_;
  std::unique_ptr<InputFile> file_;
  mutable std::shared_ptr<std::byte> mapping_;
  std::span<const std::byte> memory_;
  Foreign foreign_;
  mutable std::pair<std::string, at::Tensor> fetched_;  ///< The last fetched tensor, flat.
  int64_t data_start_ = 0;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> metadata_;
};

/// The format's name for a type, such as "BF16".
std::string_view safetensors_name(at::ScalarType type);

}  // namespace torchsmash
