#include "torchsmash/weights/packed/cpu_matmul.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "torchsmash/base/parallel.h"
#include "torchsmash/weights/packed/schedule.h"
#include "torchsmash/weights/packed/thread_scratch.h"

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
  thread_local ThreadScratch memory;
  return memory.take<std::byte>(bytes).data();
}

}  // namespace

CpuMatmul::CpuMatmul(const kernels::Panels& panels, Activations activations,
                     const InputRange& range)
    : kernels_(active_kernels()),
      panels_(panels),
      quantizes_inputs_(quantizes_inputs(panels.layout, activations)),
      is_static_(is_static(panels.layout, activations, range)),
      range_(range),
      input_bytes_(quantizes_inputs_ ? rounded_row_bytes(panels.layout)
                                     : padded_row_floats(panels.layout) * int64_t{sizeof(float)}) {}

bool CpuMatmul::quantizes_inputs(const PanelLayout& layout, Activations activations) {
  // For an input shorter than a long block, rounding would cost more than it saves.
  return activations == Activations::kInt8 && supports_int8(layout) &&
         layout.columns >= kernels::kLongBlock;
}

bool CpuMatmul::is_static(const PanelLayout& layout, Activations activations,
                          const InputRange& range) {
  return activations == Activations::kInt8 && range.bits > 0 && supports_static(layout);
}

int CpuMatmul::code_of_zero() const {
  return range_.zero_point + (quantizes_inputs_ ? shift_of(range_) : 0);
}

void CpuMatmul::quantize(const PanelLayout& layout, const float* x, std::byte* quantized) const {
  kernels_.round_activations(layout, x, range_.step, shift_of(range_), quantized);
}

void CpuMatmul::prepare(const float* x, int64_t count, std::byte* prepared) const {
  const PanelLayout& layout = panels_.layout;
  if (!quantizes_inputs_)
    return pad_activations(layout, x, count, reinterpret_cast<float*>(prepared),
                           padded_row_floats(layout));
  if (layout.padded_columns() == layout.columns)
    return quantize_blocks(std::span(x, count * layout.columns), prepared);
  if (quantizes_padded_inputs() && count > 1) {
    // Rounding many blocks in one call is worth a copy.
    constexpr int64_t kAtOnce = 8;
    const int64_t stride = layout.padded_columns();
    thread_local ThreadScratch memory;
    const std::span padded = memory.take<float>(kAtOnce * stride);
    for (int64_t first = 0; first < count; first += kAtOnce) {
      const int64_t some = std::min(kAtOnce, count - first);
      pad_activations(layout, x + first * layout.columns, some, padded.data(), stride);
      quantize_blocks(padded.first(some * stride), prepared + first * input_bytes_);
    }
    return;
  }
  for (; count > 0; --count, x += layout.columns, prepared += input_bytes_)
    quantize(layout, x, prepared);
}

void CpuMatmul::prepare(const InputTransform& transform, const float* x, int64_t count,
                        std::byte* prepared) const {
  if (transform.is_identity()) return prepare(x, count, prepared);
  constexpr int64_t kFloatsAtOnce = 2048;
  const int64_t columns = panels_.layout.columns;
  const int64_t step = divide_up(kFloatsAtOnce, columns);
  thread_local ThreadScratch memory;
  const std::span transformed = memory.take<float>(step * columns);
  for (int64_t first = 0; first < count; first += step) {
    const int64_t some = std::min(step, count - first);
    transform.apply(x + first * columns, some, columns, transformed.data());
    prepare(transformed.data(), some, prepared + first * input_bytes_);
  }
}

bool CpuMatmul::prepares_like(const CpuMatmul& other) const {
  const auto traits = [](const CpuMatmul& one) {
    const PanelLayout& layout = one.panels_.layout;
    return std::tuple(one.quantizes_inputs_, one.range_, layout.columns, layout.group_size,
                      layout.block(), layout.level_bits(), layout.levels, layout.center);
  };
  return traits(*this) == traits(other);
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
  pad_activations(layout, shifts.data(), 1, padded.data(), 0);
  at::Tensor outputs = at::empty({layout.rows}, at::kFloat);
  kernels_.matmul_float(panels_, padded.data(), 1,
                        {.rows = {0, layout.rows}, .y = outputs.data_ptr<float>()});
  return outputs;
}

void CpuMatmul::multiply(const std::byte* prepared, int64_t count,
                         const kernels::Output& out) const {
  if (quantizes_inputs_)
    return kernels_.matmul_int8(panels_, {prepared, count, range_.bits > 0}, out);
  kernels_.matmul_float(panels_, reinterpret_cast<const float*>(prepared), count, out);
}

/// Calls `start(inputs)` on a thread, and then `multiply(inputs, part)` for its parts of their
/// output.
template <typename Start, typename Multiply>
void CpuMatmul::schedule(int64_t count, const kernels::Output& out, const Start& start,
                         const Multiply& multiply) const {
  Schedule schedule(count, input_bytes_,
                    {out.rows.begin / kPanelRows, divide_up(out.rows.end, kPanelRows)},
                    panels_.layout.columns);
  parallel_for(0, schedule.threads(), 1, [&](int64_t thread, int64_t /*end*/) {
    schedule.serve(thread, start, [&](Range inputs, Range panels) {
      const Range rows = {std::max(panels.begin * kPanelRows, out.rows.begin),
                          std::min(panels.end * kPanelRows, out.rows.end)};
      multiply(inputs, out.narrowed(rows, inputs.begin));
    });
  });
}

void CpuMatmul::run(int64_t count, Fill fill, const kernels::Output& out) const {
  if (skips_columns(panels_.layout, quantizes_inputs_, count)) return run_split_k(fill, out);
  const auto memory = [&](Range inputs) {
    return scratch((inputs.end - inputs.begin) * input_bytes_);
  };
  schedule(
      count, out, [&](Range inputs) { fill(inputs, memory(inputs)); },
      [&](Range inputs, const kernels::Output& part) {
        multiply(memory(inputs), inputs.end - inputs.begin, part);
      });
}

void CpuMatmul::run(const InputTransform& transform, const float* x, int64_t count,
                    const kernels::Output& out) const {
  const auto fill = [&](Range some, std::byte* prepared) {
    prepare(transform, x + some.begin * panels_.layout.columns, some.end - some.begin, prepared);
  };
  run(count, fill, out);
}

void CpuMatmul::run(const kernels::RoundedInputs& inputs, const kernels::Output& out) const {
  const auto multiply_some = [&](Range some, const kernels::Output& part) {
    kernels::RoundedInputs own = inputs;
    own.count = some.end - some.begin;
    own.is_static = range_.bits > 0;
    if (own.starts == nullptr) {
      own.x += some.begin * input_bytes_;
    } else {
      own.starts += some.begin;
    }
    kernels_.matmul_int8(panels_, own, part);
  };
  schedule(inputs.count, out, [](Range) {}, multiply_some);
}

void CpuMatmul::run_jointly(const float* x, std::span<const Matvec> products) {
  int64_t panels = 0;
  for (const Matvec& one : products) panels += divide_up(one.out.rows.end, kPanelRows);
  const CpuMatmul& first = *products[0].matmul;
  Schedule schedule(1, first.input_bytes_, {0, panels}, first.panels_.layout.columns);
  parallel_for(0, schedule.threads(), 1, [&](int64_t thread, int64_t /*end*/) {
    const Matvec* prepared_for = nullptr;
    schedule.serve(
        thread, [](Range) {},
        [&](Range /*inputs*/, Range run) {
          int64_t start = 0;
          for (const Matvec& one : products) {
            const Range rows = {std::max<int64_t>(0, run.begin - start) * kPanelRows,
                                std::min(one.out.rows.end, (run.end - start) * kPanelRows)};
            start += divide_up(one.out.rows.end, kPanelRows);
            if (rows.begin >= rows.end) continue;
            std::byte* const prepared = scratch(one.matmul->input_bytes_);
            if (std::exchange(prepared_for, &one) != &one)
              one.matmul->prepare(*one.transform, x, 1, prepared);
            one.matmul->multiply(prepared, 1, one.out.narrowed(rows));
          }
        });
  });
}

// Splits the columns (K) among threads. Splitting the rows would make each thread read short pieces
// of the columns.
void CpuMatmul::run_split_k(Fill fill, const kernels::Output& out) const {
  const int64_t rows = out.rows.end - out.rows.begin;
  const int parts = at::get_num_threads();
  std::vector<float> others((parts - 1) * rows);
  parallel_for(0, parts, 1, [&](int64_t part, int64_t end) {
    std::byte* const prepared = scratch(input_bytes_);
    fill({0, 1}, prepared);
    for (; part < end; ++part) {
      multiply(prepared, 1,
               {out.rows, nullptr, part == 0 ? out.y : &others[(part - 1) * rows], 0,
                static_cast<int>(part), parts});
    }
  });
  for (int part = 1; part < parts; ++part)
    std::transform(out.y, out.y + rows, &others[(part - 1) * rows], out.y, std::plus());
  kernels_.apply_epilogue({out.y}, 1, out);
}

}  // namespace torchsmash
