#include "torchsmash/weights/packed/cpu_matmul.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <cstdlib>

#include "torchsmash/base/fail.h"
#include "torchsmash/weights/packed/schedule.h"

namespace torchsmash {
namespace {

using kernels::divide_up;
using kernels::kPanelRows;
using kernels::PanelLayout;

/// Returns the shift that makes a statically quantized level fit a signed byte when it is
/// subtracted.
int shift_of(const InputRange& range) {
  return range.bits == 0 ? 0 : (1 << (range.bits - 1)) - range.zero_point;
}

/// Room for prepared inputs, kept from call to call.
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

CpuMatmul::CpuMatmul(const kernels::Panels& panels, Activations activations,
                     const InputRange& range)
    : kernels_(active_kernels()),
      panels_(panels),
      quantizes_inputs_(quantizes_inputs(panels.layout, activations)),
      range_(range),
      input_bytes_(quantizes_inputs_ ? rounded_row_bytes(panels.layout)
                                     : padded_row_floats(panels.layout) * int64_t{sizeof(float)}) {}

bool CpuMatmul::quantizes_inputs(const PanelLayout& layout, Activations activations) {
  return activations == Activations::kInt8 && supports_int8(layout);
}

void CpuMatmul::quantize(const PanelLayout& layout, const float* x, std::byte* quantized) const {
  kernels_.round_activations(layout, x, range_.step, shift_of(range_), quantized);
}

void CpuMatmul::prepare(const float* x, int64_t count, std::byte* prepared) const {
  const PanelLayout& layout = panels_.layout;
  if (quantizes_inputs_ && layout.padded_columns() == layout.columns)
    return quantize_blocks(std::span(x, count * layout.columns), prepared);
  for (; count > 0; --count, x += layout.columns, prepared += input_bytes_) {
    if (quantizes_inputs_) {
      quantize(layout, x, prepared);
    } else {
      pad_activations(layout, x, reinterpret_cast<float*>(prepared));
    }
  }
}

void CpuMatmul::quantize_blocks(std::span<const float> x, std::byte* quantized) const {
  PanelLayout layout = panels_.layout;
  layout.group_size = layout.block();
  layout.columns = std::ssize(x);
  quantize(layout, x.data(), quantized);
}

// The int8 kernel reads statically quantized levels shifted.
at::Tensor CpuMatmul::missing_outputs() const {
  if (!quantizes_inputs_ || range_.bits == 0) return {};
  const PanelLayout& layout = panels_.layout;
  const std::vector<float> shifts(layout.columns,
                                  range_.step * static_cast<float>(shift_of(range_)));
  std::vector<float> padded(padded_row_floats(layout));
  pad_activations(layout, shifts.data(), padded.data());
  at::Tensor outputs = at::empty({layout.rows}, at::kFloat);
  kernels_.matmul_float(panels_, padded.data(), 1,
                        {.rows = {0, layout.rows}, .y = outputs.data_ptr<float>()});
  return outputs;
}

void CpuMatmul::multiply(const std::byte* prepared, int64_t count,
                         const kernels::Output& out) const {
  if (quantizes_inputs_) return kernels_.matmul_int8(panels_, prepared, count, out);
  kernels_.matmul_float(panels_, reinterpret_cast<const float*>(prepared), count, out);
}

void CpuMatmul::run(int64_t count, Fill fill, const kernels::Output& out) const {
  if (skips_columns(panels_.layout, quantizes_inputs_, count)) return run_split_k(fill, out);
  Schedule schedule(count, input_bytes_,
                    {out.rows.begin / kPanelRows, divide_up(out.rows.end, kPanelRows)},
                    panels_.layout.columns);
  at::parallel_for(0, schedule.threads(), 1, [&](int64_t thread, int64_t /*end*/) {
    std::byte* const prepared = scratch(schedule.most_inputs() * input_bytes_);
    const auto work = [&](Range inputs, Range panels) {
      const Range rows = {std::max(panels.begin * kPanelRows, out.rows.begin),
                          std::min(panels.end * kPanelRows, out.rows.end)};
      multiply(prepared, inputs.end - inputs.begin, out.narrowed(rows, inputs.begin));
    };
    schedule.serve(thread, [&](Range inputs) { fill(inputs, prepared); }, work);
  });
}

// Splits the columns (K) among threads. Splitting the rows would make each thread read short pieces
// of the columns.
void CpuMatmul::run_split_k(Fill fill, const kernels::Output& out) const {
  const int64_t rows = out.rows.end - out.rows.begin;
  const int parts = at::get_num_threads();
  std::vector<float> others((parts - 1) * rows);
  at::parallel_for(0, parts, 1, [&](int64_t part, int64_t end) {
    std::byte* const prepared = scratch(input_bytes_);
    fill({0, 1}, prepared);
    for (; part < end; ++part) {
      multiply(prepared, 1,
               {out.rows, part == 0 ? out.bias : nullptr,
                part == 0 ? out.y : &others[(part - 1) * rows], 0, static_cast<int>(part), parts});
    }
  });
  for (int part = 1; part < parts; ++part)
    std::transform(out.y, out.y + rows, &others[(part - 1) * rows], out.y, std::plus());
}

}  // namespace torchsmash
