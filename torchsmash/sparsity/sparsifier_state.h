#pragma once

#include <ATen/core/Tensor.h>
#include <nlohmann/json.hpp>

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace torchsmash {

/// The per-item state that a sparsifier's `update_mask` keeps between steps.
struct ItemState {
  nlohmann::json values = nlohmann::json::object();
  std::map<std::string, at::Tensor> tensors;
};

/// The complete state of a sparsifier.
struct SparsifierState {
  struct Item {
    std::string name;
    nlohmann::json config;
    ItemState state;
    at::Tensor data;         ///< Unmasked. It shares memory with the sparsifier's.
    at::Tensor mask;         ///< Bool, in the sparse COO layout.
    bool in_module = false;  ///< It came from `add_module`.
    bool squashed = false;
  };

  std::vector<Item> items;

  const Item& operator[](std::string_view name) const;

  /// Writes a safetensors file, in which a mask takes one bit per element.
  void save(const std::filesystem::path& path) const;
  static SparsifierState load(const std::filesystem::path& path);
};

}  // namespace torchsmash
