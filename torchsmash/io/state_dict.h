#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace torchsmash {

/// The location of a tensor in the storages of an archive.
struct PickledTensor {
  std::string storage;
  c10::ScalarType type = c10::kFloat;
  int64_t offset = 0;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;

  auto operator<=>(const PickledTensor&) const = default;
};

/// Reads the pickle of a dict of tensors, in its order, and runs none of its code. LibTorch's own
/// reader does not take the `OrderedDict` that `state_dict()` returns. `file` is for errors.
std::vector<std::pair<std::string, PickledTensor>> parse_state_dict(std::string_view pickle,
                                                                    const std::string& file);

}  // namespace torchsmash
