#include "torchsmash/weights/packed_weight.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>

#include <cstdlib>

#include "torchsmash/fail.h"
#include "torchsmash/weights/matrix.h"
#include "torchsmash/weights/repacking.h"
#include "torchsmash/weights/weight_memory.h"

namespace torchsmash {
namespace {

using kernels::divide_up;
using kernels::kInputsPerPass;
using kernels::kPanelRows;
using kernels::PanelLayout;

PanelLayout checked_layout(const CompressedWeight& weight) {
  weight.validate();
  return layout_of(weight);
}

bool rounds_activations(const PanelLayout& layout, Activations activations) {
  return activations == Activations::kInt8 && supports_int8(layout);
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

std::string kernel_for(const CompressedWeight& weight) {
  constexpr std::array kCellNames = {"w4", "w8", "f16", "bf16", "f32"};
  const PanelLayout layout = layout_of(weight);
  return fmt::format("{}/{}_{}{}", active_kernels().name,
                     rounds_activations(layout, weight.activations) ? "int8" : "f32",
                     kCellNames.at(static_cast<size_t>(layout.cell)),
                     layout.masked ? "_sparse" : "");
}

PackedWeight::PackedWeight(const CompressedWeight& weight)
    : shape_(weight.shape),
      axes_(weight.axes),
      bits_(weight.bits),
      activations_(weight.activations),
      encoding_(encoding_of(weight)),
      panels_{.layout = checked_layout(weight)},
      memory_(allocate_weight(panels_.layout.total_bytes())),
      rounds_activations_(rounds_activations(panels_.layout, activations_)),
      kernels_(active_kernels()) {
  panels_.data = memory_.get();
  to_panels(weight, panels_);
}

CompressedWeight PackedWeight::unpack() const {
  return from_panels(panels_,
                     {.shape = shape_, .axes = axes_, .bits = bits_, .activations = activations_},
                     encoding_);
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
