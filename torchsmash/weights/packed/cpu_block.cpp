#include "torchsmash/weights/packed/cpu_block.h"

#include <ATen/Parallel.h>

#include "torchsmash/base/parallel.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cpu_windows.h"
#include "torchsmash/weights/packed/output_memory.h"

namespace torchsmash {
namespace {

/// Returns a layer's output from `position` on, redirected to `y` if that is set.
kernels::Output output_from(const CpuConvolution& layer, int64_t position, float* y = nullptr) {
  kernels::Output out = layer.out.narrowed(layer.out.rows, position);
  if (y != nullptr) out.y = y;
  return out;
}

/// Runs a block on bands of output lines. Lines are counted through the whole batch.
class Bands {
 public:
  Bands(const ConvolutionBlock& block, const at::Tensor& image)
      : block_(block),
        geometry_(block.depthwise->geometry),
        kernel_(block.depthwise->kernel()),
        image_(block.expansion == nullptr ? image.data_ptr<float>() : nullptr),
        taps_(block.depthwise->taps()),
        inputs_(image.sizes()) {
    if (const CpuConvolution* first = block.expansion) {
      inputs_ = window_sizes(inputs_, first->kernel(), first->geometry, first->shape[0]);
      expand_ = start_convolution(*first, image);
    }
    if (block.projection != nullptr) block.projection->transform.check_width(inputs_[3]);
    outputs_ = window_sizes(inputs_, kernel_, geometry_, inputs_[3]);
    band_ = std::max<int64_t>(1, kernels::kInputsPerPass / inputs_[2] / geometry_.stride[0]);
    // A whole number of bands' new lines, so that they seldom wrap around.
    const int64_t fresh = band_ * geometry_.stride[0];
    if (expand_)
      ring_ = std::min(inputs_[1], kernels::round_up(fresh - geometry_.stride[0] + reach(), fresh));
  }

  int64_t lines() const { return outputs_[0] * outputs_[1]; }
  int64_t scratch_floats() const {
    return kernels::round_up(
        ring_ * line_floats() + (kernels::kStrip + band_ * outputs_[2]) * outputs_[3],
        kernels::kLineLanes);
  }

  void run(Range lines, float* scratch) const {
    const int64_t height = outputs_[1];
    for (int64_t sample = lines.begin / height; sample * height < lines.end; ++sample) {
      run_sample(sample,
                 {std::max<int64_t>(0, lines.begin - sample * height),
                  std::min(height, lines.end - sample * height)},
                 scratch);
    }
  }

 private:
  int64_t reach() const { return (kernel_[0] - 1) * geometry_.dilation[0] + 1; }
  int64_t line_floats() const { return inputs_[2] * inputs_[3]; }
  int64_t top_of(int64_t line) const { return line * geometry_.stride[0] - geometry_.padding[0]; }

  void run_sample(int64_t sample, Range lines, float* ring) const {
    float* const sums = ring + ring_ * line_floats();
    float* const band = sums + kernels::kStrip * outputs_[3];
    auto* const band_codes = reinterpret_cast<uint8_t*>(band);
    const int64_t width = outputs_[2];
    std::vector<kernels::Windows::Line> covered;
    // The ring starts so that the first band's lines end where it does.
    const int64_t turn = expand_ ? ring_ - (top_of(lines.begin + band_ - 1) + reach()) % ring_ : 0;
    const auto input_line = [&](int64_t line) -> const float* {
      return expand_ ? ring + (line + turn) % ring_ * line_floats()
                     : image_ + (sample * inputs_[1] + line) * line_floats();
    };
    int64_t expanded = 0;
    for (int64_t first = lines.begin; first < lines.end; first += band_) {
      const int64_t end = std::min(first + band_, lines.end);
      const int64_t needed = std::min(inputs_[1], top_of(end - 1) + reach());
      for (expanded = std::max(expanded, top_of(first)); expand_ && expanded < needed;) {
        const int64_t place = (expanded + turn) % ring_;
        const int64_t count = std::min(needed - expanded, ring_ - place);
        const int64_t position = (sample * inputs_[1] + expanded) * inputs_[2];
        expand_({position, position + count * inputs_[2]},
                output_from(*block_.expansion, position, ring + place * line_floats()));
        expanded += count;
      }
      const int64_t position = (sample * outputs_[1] + first) * width;
      for (int64_t line = first; line < end; ++line) {
        covered.clear();
        for (int64_t tap = 0; tap < kernel_[0]; ++tap) {
          const int64_t read = top_of(line) + tap * geometry_.dilation[0];
          if (read >= 0 && read < inputs_[1])
            covered.push_back({input_line(read), row_of<float>(taps_, tap * kernel_[1])});
        }
        const int64_t offset = (line - first) * width;
        kernels::Output out = output_from(*block_.depthwise, position + offset);
        if (block_.quantizer != nullptr) {
          out.codes = block_.quantizer->output(band_codes + offset * outputs_[3]);
        } else if (block_.projection != nullptr) {
          out.y = band + offset * outputs_[3];
        }
        filter(covered, sums, out);
      }
      const CpuConvolution* const last = block_.projection;
      const int64_t count = (end - first) * width;
      if (block_.quantizer != nullptr) {
        multiply_codes(last->matmul, band_codes, count, output_from(*last, position));
      } else if (last != nullptr) {
        last->matmul.run(last->transform, band, count, output_from(*last, position));
      }
    }
  }

  void filter(std::span<const kernels::Windows::Line> lines, float* sums,
              const kernels::Output& out) const {
    active_kernels().depthwise({.lines = lines,
                                .width = inputs_[2],
                                .channels = inputs_[3],
                                .outputs = outputs_[2],
                                .taps = kernel_[1],
                                .stride = geometry_.stride[1],
                                .padding = geometry_.padding[1],
                                .dilation = geometry_.dilation[1],
                                .sums = sums},
                               out);
  }

  const ConvolutionBlock& block_;
  const ConvolutionGeometry& geometry_;
  at::IntArrayRef kernel_;
  const float* image_;
  at::Tensor taps_;
  PartialConvolution expand_;
  at::DimVector inputs_;  ///< This and the next are the depthwise layer's.
  at::DimVector outputs_;
  int64_t band_ = 0;  ///< The output lines that are computed together.
  int64_t ring_ = 0;  ///< The expanded lines that are kept.
};

}  // namespace

bool is_worth_a_block(at::IntArrayRef image) {
  constexpr int64_t kFloatsInCache = 64 << 10;
  // A band must make up for reading the weights again, and a thread for the lines that its
  // neighbour expands too.
  constexpr int64_t kMinLines = 12;
  const int64_t threads = at::get_num_threads();
  return image[1] * image[2] >= kernels::kInputsPerPass &&
         c10::multiply_integers(image) > threads * kFloatsInCache &&
         image[0] * image[1] >= threads * kMinLines;
}

void convolve_block(const ConvolutionBlock& block, const at::Tensor& image) {
  const Bands bands(block, image);
  const int64_t threads = at::get_num_threads();
  const at::Tensor scratch = empty_output({threads, bands.scratch_floats()});
  parallel_for(0, threads, 1, [&](int64_t thread, int64_t end) {
    bands.run({bands.lines() * thread / threads, bands.lines() * end / threads},
              row_of<float>(scratch, thread));
  });
}

}  // namespace torchsmash
