#pragma once

#include <c10/util/FunctionRef.h>

#include "torchsmash/device/cpu_kernels.h"
#include "torchsmash/weights/format/input_transform.h"

namespace torchsmash {

using kernels::Range;

/// Runs the CPU kernels of one packed matrix on LibTorch's threads.
class CpuMatmul {
 public:
  /// With static quantization to `range`, the inputs must be on its levels already.
  CpuMatmul(const kernels::Panels& panels, Activations activations, const InputRange& range);

  static bool quantizes_inputs(const kernels::PanelLayout& layout, Activations activations);
  bool quantizes_inputs() const { return quantizes_inputs_; }
  const kernels::Panels& panels() const { return panels_; }
  const InputRange& range() const { return range_; }

  /// Whether the static GEMM of `cpu_static.h` can stand in for `run`.
  static bool is_static(const kernels::PanelLayout& layout, Activations activations,
                        const InputRange& range);
  bool is_static() const { return is_static_; }

  /// The zero point with which the static GEMM leaves out `missing_outputs()`, as `run` does.
  int code_of_zero() const;

  /// The size of an input in the form that the kernel reads.
  int64_t input_bytes() const { return input_bytes_; }

  void prepare(const float* x, int64_t count, std::byte* prepared) const;

  /// Transforms the inputs first, a few at a time, so that they stay in the cache.
  void prepare(const InputTransform& transform, const float* x, int64_t count,
               std::byte* prepared) const;

  /// Whether `prepare` gives both the same bytes.
  bool prepares_like(const CpuMatmul& other) const;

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

  /// Transforms and multiplies `count` consecutive inputs.
  void run(const InputTransform& transform, const float* x, int64_t count,
           const kernels::Output& out) const;

  /// Multiplies inputs that are quantized already, of which there may be any number.
  void run(const kernels::RoundedInputs& inputs, const kernels::Output& out) const;

  /// A product with one input.
  struct Matvec {
    const CpuMatmul* matmul;
    const InputTransform* transform;
    kernels::Output out;  ///< It has all the rows.
  };

  /// Runs products with the same input as if their weights were one, so the threads meet only once.
  /// None of them may skip columns.
  static void run_jointly(const float* x, std::span<const Matvec> products);

 private:
  template <typename Start, typename Multiply>
  void schedule(int64_t count, const kernels::Output& out, const Start& start,
                const Multiply& multiply) const;

  void quantize(const kernels::PanelLayout& layout, const float* x, std::byte* quantized) const;
  void multiply(const std::byte* prepared, int64_t count, const kernels::Output& out) const;
  void run_split_k(Fill fill, const kernels::Output& out) const;

  const kernels::KernelSet& kernels_;
  kernels::Panels panels_;
  bool quantizes_inputs_;
  bool is_static_;
  InputRange range_;
  int64_t input_bytes_;
};

}  // namespace torchsmash
