#pragma once

#include <c10/util/FunctionRef.h>

#include "kernels/cpu/matmul.h"
#include "torchsmash/weights/format/compressed_weight.h"

namespace torchsmash {

using kernels::Range;

/// The fastest kernels that this CPU runs, or those that `TORCHSMASH_ISA` names.
const kernels::KernelSet& active_kernels();

/// Runs the CPU kernels of one packed matrix on LibTorch's threads.
class CpuMatmul {
 public:
  /// With static quantization to `range`, the inputs must be on its levels already.
  CpuMatmul(const kernels::Panels& panels, Activations activations, const InputRange& range);

  static bool quantizes_inputs(const kernels::PanelLayout& layout, Activations activations);
  bool quantizes_inputs() const { return quantizes_inputs_; }
  const kernels::Panels& panels() const { return panels_; }

  /// The size of an input in the form that the kernel reads.
  int64_t input_bytes() const { return input_bytes_; }

  void prepare(const float* x, int64_t count, std::byte* prepared) const;

  /// Quantizes any number of whole blocks as `prepare` would. Needs `quantizes_inputs()`.
  void quantize_blocks(std::span<const float> x, std::byte* quantized) const;

  /// Whether `quantize_blocks` prepares an input that has zeros after it, up to the padded columns.
  bool quantizes_padded_inputs() const {
    const kernels::PanelLayout& layout = panels_.layout;
    return quantizes_inputs_ && range_.bits == 0 &&
           (layout.groups() == 1 || layout.group_size % layout.block() == 0);
  }

  /// Returns the constant that `run` leaves out of each row's output. It is undefined unless int8
  /// inputs are statically quantized.
  at::Tensor missing_outputs() const;

  /// Writes the given inputs, prepared, one after the other. Any thread may ask for any input.
  using Fill = c10::function_ref<void(Range inputs, std::byte* prepared)>;
  void run(int64_t count, Fill fill, const kernels::Output& out) const;

 private:
  void quantize(const kernels::PanelLayout& layout, const float* x, std::byte* quantized) const;
  void multiply(const std::byte* prepared, int64_t count, const kernels::Output& out) const;
  void run_split_k(Fill fill, const kernels::Output& out) const;

  const kernels::KernelSet& kernels_;
  kernels::Panels panels_;
  bool quantizes_inputs_;
  InputRange range_;
  int64_t input_bytes_;
};

}  // namespace torchsmash
