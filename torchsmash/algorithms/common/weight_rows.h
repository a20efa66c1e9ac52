#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

namespace torchsmash {

/// A weight as a matrix with a row for each output, which need not fit in memory.
struct WeightRows {
  std::string name;
  std::vector<int64_t> shape;
  std::vector<int64_t> axes;  ///< For `CompressedWeight::axes`.
  int64_t rows_at_once = 0;
  bool is_pruned = false;  ///< Its zeros must stay exact.
  /// It is a float weight with input thresholds, which `read` would lose.
  bool has_thresholds = false;
  bool is_only_sized = false;  ///< Any codes will do, so no time is spent on choosing them.

  /// Reads the rows from `begin` to `end` in the weight's own type. It is null if no algorithm may
  /// take the weight.
  std::function<at::Tensor(int64_t begin, int64_t end)> read;

  int64_t elements() const { return c10::multiply_integers(shape); }
  int64_t rows() const { return shape.at(axes.at(0)); }
  int64_t columns() const { return elements() / rows(); }

  int64_t channels() const { return shape.at(axes.back()); }

  /// Calls `visit(first, values)` for blocks of rows that start at multiples of `multiple`.
  template <typename Visit>
  void for_each_row_block(int64_t multiple, const Visit& visit) const {
    const int64_t size = ((rows_at_once - 1) / multiple + 1) * multiple;
    for (int64_t first = 0; first < rows(); first += size) {
      visit(first, read(first, std::min(first + size, rows())));
    }
  }
};

}  // namespace torchsmash
