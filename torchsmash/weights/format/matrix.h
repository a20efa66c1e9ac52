// A weight of any rank as the matrix that algorithms and kernels work on: a row for each output.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include <c10/util/FunctionRef.h>
#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace torchsmash {

inline constexpr int64_t kMaxAxes = 64;

/// Throws unless a weight can have this shape, and be a matrix by these `CompressedWeight::axes`.
void check_shape(const std::vector<int64_t>& shape, const std::vector<int64_t>& axes);

/// The order of axes for a weight whose outputs run along `output_axis`, 0 or 1, and whose inputs
/// run along the other. The input axis goes last, so that a convolution's groups follow channels.
inline std::vector<int64_t> matrix_axes(int64_t rank, int64_t output_axis) {
  std::vector<int64_t> axes = {output_axis};
  for (int64_t axis = 2; axis < rank; ++axis) axes.push_back(axis);
  axes.push_back(1 - output_axis);
  return axes;
}

/// The order of axes for an embedding such as [1, positions, width], whose rows run along its first
/// axis that is longer than one.
inline std::vector<int64_t> embedding_axes(at::IntArrayRef shape) {
  std::vector<int64_t> axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  const auto first =
      std::find_if(axes.begin(), axes.end() - 1, [&](int64_t axis) { return shape[axis] > 1; });
  if (first != axes.end() - 1) std::rotate(axes.begin(), first, first + 1);
  return axes;
}

inline at::Tensor to_matrix(const at::Tensor& weight, at::IntArrayRef axes) {
  return weight.permute(axes).flatten(1).contiguous();
}

inline at::Tensor from_matrix(const at::Tensor& matrix, at::IntArrayRef shape,
                              at::IntArrayRef axes) {
  std::vector<int64_t> permuted(axes.size());
  std::vector<int64_t> inverse(axes.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    permuted[i] = shape[axes[i]];
    inverse[axes[i]] = static_cast<int64_t>(i);
  }
  return matrix.view(permuted).permute(inverse);
}

/// The start of a row of a contiguous matrix on the CPU.
template <typename T>
T* row_of(const at::Tensor& matrix, int64_t row) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(matrix.data_ptr()) +
                              row * matrix.size(1) * matrix.element_size());
}

/// The grain size: the number of elements that is worth waking a thread for.
inline constexpr int64_t kGrain = 1 << 15;

/// Calls `visit(begin, end)` on LibTorch's threads, for ranges that cover the rows.
void for_rows(int64_t rows, int64_t columns, c10::function_ref<void(int64_t, int64_t)> visit);

/// Whether a tensor could be [experts, rows, columns].
inline bool may_be_stack(at::IntArrayRef shape) {
  constexpr int64_t kMinSide = 8;
  return shape.size() == 3 && shape[0] > 1 && shape[1] >= kMinSide && shape[2] >= kMinSide;
}

}  // namespace torchsmash
