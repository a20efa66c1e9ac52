// Reads Fashion-MNIST (Xiao, Rasul and Vollgraf 2017, MIT licence) from its gzipped IDX files.
#pragma once

#include <torch/types.h>
#include <zlib.h>

#include <array>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

/// An array of bytes: 0, 0, 8, the number of axes, each length in four big-endian bytes, the data.
inline torch::Tensor read_idx(const std::filesystem::path& path) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (file == nullptr) throw std::runtime_error("cannot open " + path.string());
  const auto read = [&](void* to, size_t count) {
    if (gzfread(to, 1, count, file.get()) != count)
      throw std::runtime_error(path.string() + " is truncated");
  };
  std::array<uint8_t, 4> word = {};
  read(word.data(), word.size());
  if (word[2] != 8) throw std::runtime_error(path.string() + " is not an IDX file of bytes");
  std::vector<int64_t> shape(word[3]);
  for (int64_t& length : shape) {
    read(word.data(), word.size());
    for (const uint8_t byte : word) length = 256 * length + byte;
  }
  torch::Tensor bytes = torch::empty(shape, torch::kByte);
  read(bytes.data_ptr(), bytes.nbytes());
  return bytes;
}

struct Pictures {
  /// `split` is "train" or "t10k".
  Pictures(const std::filesystem::path& folder, const std::string& split)
      : images(read_idx(folder / (split + "-images-idx3-ubyte.gz")).unsqueeze(1) / 255.0 - 0.3),
        labels(read_idx(folder / (split + "-labels-idx1-ubyte.gz")).to(torch::kLong)) {}

  torch::Tensor images;
  torch::Tensor labels;
};
