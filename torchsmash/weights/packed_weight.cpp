#include "torchsmash/weights/packed_weight.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>

#include <cstdlib>

#include "torchsmash/fail.h"
#include "torchsmash/weights/codes.h"
#include "torchsmash/weights/weight_memory.h"

namespace torchsmash {
namespace {

using kernels::Cell;
using kernels::divide_up;
using kernels::kInputsPerPass;
using kernels::kPanelRows;
using kernels::Levels;
using kernels::PanelLayout;

/// Elements that are worth waking a thread for.
constexpr int64_t kGrain = 1 << 15;

PanelLayout layout_of(const CompressedWeight& weight) {
  weight.validate();
  PanelLayout layout{.rows = weight.rows(), .columns = weight.columns()};
  if (weight.bits == 16) {
    layout.cell = weight.values.scalar_type() == at::kHalf ? Cell::kFloat16 : Cell::kBFloat16;
    layout.group_size = layout.columns;
    return layout;
  }
  layout.cell = weight.bits <= 4 ? Cell::kNibble : Cell::kByte;
  layout.group_size = weight.group_size;
  layout.float32_scales = weight.scales.scalar_type() == at::kFloat;
  if (weight.zero_points.defined()) {
    layout.levels = Levels::kZeroPoint;
  } else if (weight.offsets.defined()) {
    layout.levels = Levels::kOffset;
  } else if (weight.codebook.defined()) {
    layout.levels = Levels::kTable;
    std::copy_n(weight.codebook.contiguous().const_data_ptr<float>(), 16, layout.table.begin());
  } else {
    layout.center = static_cast<float>(1 << (weight.bits - 1));
  }
  return layout;
}

template <typename T>
T* row_of(const at::Tensor& matrix, int64_t row) {
  return static_cast<T*>(matrix.data_ptr()) + row * matrix.size(1);
}

/// Scratch for one row's codes, and for its groups' zero points as codes and as floats.
struct RowBuffers {
  explicit RowBuffers(const PanelLayout& layout)
      : codes(layout.columns), zero_codes(layout.groups()), zeros(layout.groups()) {}
  std::vector<uint8_t> codes;
  std::vector<uint8_t> zero_codes;
  std::vector<float> zeros;
};

template <typename Visit>
void for_each_row(const PanelLayout& layout, const Visit& visit) {
  at::parallel_for(0, layout.rows, divide_up(kGrain, layout.columns),
                   [&](int64_t row, int64_t end) {
                     RowBuffers buffers(layout);
                     for (; row < end; ++row) visit(row, buffers);
                   });
}

at::Tensor contiguous_or_undefined(const at::Tensor& part, at::ScalarType type) {
  return part.defined() ? part.to(type).contiguous() : part;
}

/// Room for rounded activations, kept from call to call.
std::byte* scratch(int64_t bytes) {
  thread_local std::vector<std::byte> buffer;
  if (std::ssize(buffer) < bytes) buffer.resize(bytes);
  return buffer.data();
}

}  // namespace

const kernels::KernelSet& active_kernels() {
  static const kernels::KernelSet* const chosen = [] {
    const auto sets = kernels::supported_kernel_sets();
    const char* wanted = std::getenv("TORCHSMASH_ISA");
    if (wanted == nullptr || *wanted == '\0') return sets.data();
    std::vector<std::string_view> names;
    for (const kernels::KernelSet& set : sets) {
      if (set.name == wanted) return &set;
      names.push_back(set.name);
    }
    fail("TORCHSMASH_ISA is '{}', but this CPU runs only: {}", wanted, fmt::join(names, ", "));
  }();
  return *chosen;
}

PackedWeight::PackedWeight(const CompressedWeight& weight)
    : shape_(weight.shape),
      axes_(weight.axes),
      bits_(weight.bits),
      activations_(weight.activations),
      panels_{.layout = layout_of(weight)},
      memory_(allocate_weight(panels_.layout.total_bytes())),
      rounds_activations_(activations_ == Activations::kInt8 && supports_int8(panels_.layout)),
      kernels_(active_kernels()) {
  panels_.data = memory_.get();
  const PanelLayout& layout = panels_.layout;
  const at::Tensor values = weight.values.contiguous();
  const at::Tensor scales = contiguous_or_undefined(weight.scales, at::kFloat);
  const at::Tensor offsets = contiguous_or_undefined(weight.offsets, at::kFloat);
  const at::Tensor zero_points = contiguous_or_undefined(weight.zero_points, at::kByte);
  for_each_row(layout, [&](int64_t row, RowBuffers& buffers) {
    if (!layout.has_codes()) {
      pack_row(panels_, row, row_of<uint16_t>(values, row));
      return;
    }
    unpack_bits(row_of<uint8_t>(values, row), bits_, buffers.codes);
    pack_row(panels_, row, buffers.codes.data());
    pack_groups(layout, row, row_of<float>(scales, row), panels_.scales());
    if (offsets.defined()) pack_groups(layout, row, row_of<float>(offsets, row), panels_.shifts());
    if (zero_points.defined()) {
      unpack_bits(row_of<uint8_t>(zero_points, row), bits_, buffers.zero_codes);
      std::ranges::copy(buffers.zero_codes, buffers.zeros.begin());
      pack_groups(layout, row, buffers.zeros.data(), panels_.shifts());
    }
  });
}

CompressedWeight PackedWeight::unpack() const {
  const PanelLayout& layout = panels_.layout;
  CompressedWeight weight{
      .shape = shape_, .axes = axes_, .bits = bits_, .activations = activations_};
  if (!layout.has_codes()) {
    weight.values =
        at::empty({rows(), columns()}, layout.cell == Cell::kFloat16 ? at::kHalf : at::kBFloat16);
    for_each_row(layout, [&](int64_t row, RowBuffers&) {
      unpack_row(panels_, row, row_of<uint16_t>(weight.values, row));
    });
    return weight;
  }
  weight.group_size = layout.group_size;
  weight.values = at::empty({rows(), packed_bytes(columns(), bits_)}, at::kByte);
  weight.scales = at::empty({rows(), layout.groups()}, at::kFloat);
  if (layout.levels == Levels::kOffset) weight.offsets = at::empty_like(weight.scales);
  if (layout.levels == Levels::kTable) weight.codebook = at::tensor(at::ArrayRef(layout.table));
  if (layout.levels == Levels::kZeroPoint) {
    weight.zero_points = at::empty({rows(), packed_bytes(layout.groups(), bits_)}, at::kByte);
  }
  for_each_row(layout, [&](int64_t row, RowBuffers& buffers) {
    unpack_row(panels_, row, buffers.codes.data());
    pack_bits(buffers.codes, bits_, row_of<uint8_t>(weight.values, row));
    unpack_groups(layout, row, panels_.scales(), row_of<float>(weight.scales, row));
    if (weight.offsets.defined()) {
      unpack_groups(layout, row, panels_.shifts(), row_of<float>(weight.offsets, row));
    }
    if (weight.zero_points.defined()) {
      unpack_groups(layout, row, panels_.shifts(), buffers.zeros.data());
      std::ranges::transform(buffers.zeros, buffers.zero_codes.begin(),
                             [](float zero) { return static_cast<uint8_t>(zero); });
      pack_bits(buffers.zero_codes, bits_, row_of<uint8_t>(weight.zero_points, row));
    }
  });
  const at::ScalarType scale_type = layout.float32_scales ? at::kFloat : at::kHalf;
  weight.scales = weight.scales.to(scale_type);
  weight.offsets = contiguous_or_undefined(weight.offsets, scale_type);
  return weight;
}

std::string PackedWeight::kernel() const {
  const Cell cell = panels_.layout.cell;
  return fmt::format("{}/{}_{}", kernels_.name, rounds_activations_ ? "int8" : "f32",
                     cell == Cell::kNibble    ? "w4"
                     : cell == Cell::kByte    ? "w8"
                     : cell == Cell::kFloat16 ? "f16"
                                              : "bf16");
}

at::Tensor PackedWeight::multiply(const at::Tensor& x, Range rows, const at::Tensor& bias) const {
  at::DimVector sizes(x.sizes());
  sizes.back() = rows.end - rows.begin;
  at::Tensor y = at::detail::empty_cpu(sizes, at::kFloat);
  if (y.numel() == 0) return y;
  const kernels::Output out{.rows = rows,
                            .bias = bias.defined() ? bias.const_data_ptr<float>() : nullptr,
                            .y = y.data_ptr<float>(),
                            .stride = sizes.back()};
  const float* const inputs = x.const_data_ptr<float>();
  const int64_t count = x.numel() / columns();
  if (count < kInputsPerPass * at::get_num_threads()) {
    multiply_across_panels(inputs, count, out);
    return y;
  }
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    kernels::Output part = out;
    part.y += begin * out.stride;
    multiply_on_this_thread(inputs + begin * columns(), end - begin, part);
  });
  return y;
}

void PackedWeight::multiply_on_this_thread(const float* x, int64_t count,
                                           kernels::Output out) const {
  if (!rounds_activations_) {
    kernels_.matmul_float(panels_, x, count, out);
    return;
  }
  const int64_t row_bytes = rounded_row_bytes(panels_.layout);
  std::byte* const rounded = scratch(kInputsPerPass * row_bytes);
  for (; count > 0; count -= kInputsPerPass) {
    const int64_t inputs = std::min(count, kInputsPerPass);
    for (int64_t i = 0; i < inputs; ++i, x += columns()) {
      kernels_.round_activations(panels_.layout, x, rounded + i * row_bytes);
    }
    kernels_.matmul_int8(panels_, rounded, inputs, out);
    out.y += inputs * out.stride;
  }
}

// Each thread rounds the few inputs for itself: that costs less than a second barrier, and leaves
// them in its own cache.
void PackedWeight::multiply_across_panels(const float* x, int64_t count,
                                          const kernels::Output& out) const {
  const int64_t grain = divide_up(kGrain, kPanelRows * columns() * count);
  const auto run = [&](int64_t begin, int64_t end) {
    const Range rows = {std::max(begin * kPanelRows, out.rows.begin),
                        std::min(end * kPanelRows, out.rows.end)};
    const int64_t skipped = rows.begin - out.rows.begin;
    multiply_on_this_thread(x, count,
                            {.rows = rows,
                             .bias = out.bias == nullptr ? nullptr : out.bias + skipped,
                             .y = out.y + skipped,
                             .stride = out.stride});
  };
  at::parallel_for(out.rows.begin / kPanelRows, divide_up(out.rows.end, kPanelRows), grain, run);
}

at::Tensor PackedWeight::gather(const at::Tensor& indices) const {
  at::DimVector sizes(indices.sizes());
  sizes.push_back(columns());
  at::Tensor values = at::detail::empty_cpu(sizes, at::kFloat);
  const int64_t* const wanted = indices.const_data_ptr<int64_t>();
  auto* const out = values.data_ptr<float>();
  at::parallel_for(0, indices.numel(), divide_up(kGrain, columns()), [&](int64_t i, int64_t end) {
    for (; i < end; ++i) {
      TORCH_CHECK_INDEX(wanted[i] >= 0 && wanted[i] < rows(), "index ", wanted[i],
                        " is out of range for a table of ", rows(), " rows");
      dequantize_row(panels_, wanted[i], out + i * columns());
    }
  });
  return values;
}

}  // namespace torchsmash
