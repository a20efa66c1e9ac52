#include "torchsmash/weights/cpu_product.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <cstdlib>

#include "torchsmash/fail.h"
#include "torchsmash/weights/matrix.h"

namespace torchsmash {
namespace {

using kernels::divide_up;
using kernels::kPanelRows;
using kernels::PanelLayout;

/// A code of a fixed range fits a signed byte once this is taken from its level.
int shift_of(const InputRange& range) { return (1 << (range.bits - 1)) - range.zero_point; }

/// Room for prepared inputs, kept from call to call.
std::byte* scratch(int64_t bytes) {
  thread_local std::vector<std::byte> buffer;
  if (std::ssize(buffer) < bytes) buffer.resize(bytes);
  return buffer.data();
}

/// Each pass reads the whole weight, so it takes as many inputs as stay in the L2 cache.
int64_t inputs_per_pass(int64_t count, int64_t input_bytes) {
  constexpr int64_t kCacheBytes = 640 << 10;
  constexpr int64_t kFewest = 48;
  const int64_t most = std::clamp(kCacheBytes / input_bytes, kFewest, kernels::kInputsPerPass);
  return divide_up(count, divide_up(count, most));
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

CpuProduct::CpuProduct(const kernels::Panels& panels, Activations activations,
                       const InputRange& range)
    : kernels_(active_kernels()),
      panels_(panels),
      rounds_inputs_(rounds_inputs(panels.layout, activations)),
      range_(range),
      input_bytes_(rounds_inputs_ ? rounded_row_bytes(panels.layout)
                                  : padded_row_floats(panels.layout) * int64_t{sizeof(float)}) {}

bool CpuProduct::rounds_inputs(const PanelLayout& layout, Activations activations) {
  return activations == Activations::kInt8 && supports_int8(layout);
}

void CpuProduct::round(const PanelLayout& layout, const float* x, std::byte* rounded) const {
  if (range_.bits == 0) return kernels_.round_activations(layout, x, rounded);
  kernels_.encode_activations(layout, x, range_.step, shift_of(range_), rounded);
}

void CpuProduct::prepare(const float* x, std::byte* prepared) const {
  if (rounds_inputs_) return round(panels_.layout, x, prepared);
  pad_activations(panels_.layout, x, reinterpret_cast<float*>(prepared));
}

void CpuProduct::round_blocks(std::span<const float> x, std::byte* rounded) const {
  PanelLayout layout = panels_.layout;
  layout.group_size = layout.block();
  layout.columns = std::ssize(x);
  round(layout, x.data(), rounded);
}

// The int8 kernel reads the levels of a fixed range shifted.
at::Tensor CpuProduct::missing_outputs() const {
  if (!rounds_inputs_ || range_.bits == 0) return {};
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

void CpuProduct::run(int64_t count, Fill fill, const kernels::Output& out) const {
  const Range panels = {out.rows.begin / kPanelRows, divide_up(out.rows.end, kPanelRows)};
  const int64_t columns = panels_.layout.columns;
  const int64_t rows = out.rows.end - out.rows.begin;
  // Threads that share the inputs each read the whole weight, and those that share the panels each
  // prepare every input, which costs less than a second barrier. The smaller of the two is
  // repeated.
  constexpr int64_t kInputCost = 6;
  if (count >= at::get_num_threads() && kInputCost * count > rows) {
    at::parallel_for(0, count, divide_up(kGrain, rows * columns), [&](int64_t begin, int64_t end) {
      run_on_this_thread({begin, end}, fill, out);
    });
    return;
  }
  const int64_t grain = divide_up(kGrain, kPanelRows * columns * count);
  at::parallel_for(panels.begin, panels.end, grain, [&](int64_t begin, int64_t end) {
    const Range own = {std::max(begin * kPanelRows, out.rows.begin),
                       std::min(end * kPanelRows, out.rows.end)};
    const int64_t skipped = own.begin - out.rows.begin;
    run_on_this_thread({0, count}, fill,
                       {.rows = own,
                        .bias = out.bias == nullptr ? nullptr : out.bias + skipped,
                        .y = out.y + skipped,
                        .stride = out.stride});
  });
}

void CpuProduct::run_on_this_thread(Range inputs, Fill fill, kernels::Output out) const {
  const int64_t pass = inputs_per_pass(inputs.end - inputs.begin, input_bytes_);
  std::byte* const prepared = scratch(pass * input_bytes_);
  out.y += inputs.begin * out.stride;
  for (int64_t first = inputs.begin; first < inputs.end;
       first += pass, out.y += pass * out.stride) {
    const int64_t count = std::min(pass, inputs.end - first);
    fill({first, first + count}, prepared);
    if (rounds_inputs_) {
      kernels_.matmul_int8(panels_, prepared, count, out);
    } else {
      kernels_.matmul_float(panels_, reinterpret_cast<const float*>(prepared), count, out);
    }
  }
}

}  // namespace torchsmash
