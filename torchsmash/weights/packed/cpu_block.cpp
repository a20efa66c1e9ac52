#include "torchsmash/weights/packed/cpu_block.h"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>

#include "torchsmash/base/parallel.h"
#include "torchsmash/weights/packed/cpu_windows.h"
#include "torchsmash/weights/packed/output_memory.h"
#include "torchsmash/weights/packed/thread_scratch.h"

namespace torchsmash {
namespace {

kernels::Output output_from(const CpuConvolution& layer, int64_t position) {
  return layer.out.narrowed(layer.out.rows, position);
}

at::DimVector sizes_after(const CpuConvolution* layer, at::IntArrayRef image) {
  return layer == nullptr ? at::DimVector(image)
                          : window_sizes(image, layer->kernel(), layer->geometry, layer->shape[0]);
}

/// Runs a block on bands of output lines. Lines are counted through the whole batch. `Value` is the
/// type of the depthwise layer's inputs.
template <typename Value>
class Bands {
 public:
  Bands(const ConvolutionBlock& block, const at::Tensor& image)
      : block_(block),
        geometry_(block.depthwise->geometry),
        kernel_(block.depthwise->kernel()),
        image_(image),
        inputs_(sizes_after(block.expansion, image.sizes())),
        outputs_(sizes_after(block.depthwise, inputs_)),
        band_(std::max<int64_t>(1, kernels::kInputsPerPass / inputs_[2] / geometry_.stride[0])) {
    if constexpr (kHasFloats) {
      memory_ = block.depthwise->taps();
      taps_ = memory_.data_ptr<float>();
    } else {
      taps_ = block.integers->filter().weights;
    }
    if (block.projection != nullptr) block.projection->transform.check_width(inputs_[3]);
    if (block.expansion == nullptr) return;
    expand_ = start_convolution(*block.expansion, image);
    // A whole number of bands' new lines, so that they seldom wrap around.
    const int64_t fresh = band_ * geometry_.stride[0];
    ring_ = std::min(inputs_[1], kernels::round_up(fresh - geometry_.stride[0] + reach(), fresh));
  }

  void run() const {
    const int64_t threads = at::get_num_threads();
    const int64_t height = outputs_[1];
    parallel_for(0, threads, 1, [&](int64_t thread, int64_t end) {
      const Range lines = {outputs_[0] * height * thread / threads,
                           outputs_[0] * height * end / threads};
      thread_local ThreadScratch ring_memory;
      thread_local ThreadScratch band_memory;
      float* const band =
          band_memory.take<float>((band_pixels() + kernels::kStrip) * outputs_[3]).data();
      const Worker worker = {ring_memory.take<Value>(ring_ * line_size()).data(), band,
                             own_expansion(), own_projection(band)};
      for (int64_t sample = lines.begin / height; sample * height < lines.end; ++sample) {
        run_sample(sample,
                   {std::max<int64_t>(0, lines.begin - sample * height),
                    std::min(height, lines.end - sample * height)},
                   worker);
      }
    });
  }

 private:
  static constexpr bool kHasFloats = std::is_same_v<Value, float>;
  using Windows = kernels::WindowsOf<Value>;

  /// What one thread works with.
  struct Worker {
    Value* ring;
    float* band;  ///< The projection's floats or codes, and then `Windows::sums`.
    PartialConvolution expand;
    PartialConvolution project;  ///< Its positions are those of the band.
  };

  int64_t reach() const { return (kernel_[0] - 1) * geometry_.dilation[0] + 1; }
  int64_t line_size() const { return inputs_[2] * inputs_[3]; }
  int64_t band_pixels() const { return band_ * outputs_[2]; }
  int64_t top_of(int64_t line) const { return line * geometry_.stride[0] - geometry_.padding[0]; }

  PartialConvolution own_expansion() const {
    return expand_ && block_.expansion->is_pointwise() && !image_.is_floating_point()
               ? start_repeated_matmul(block_.expansion->matmul, image_.data_ptr<uint8_t>())
               : std::cref(expand_);
  }

  PartialConvolution own_projection(float* band) const {
    const CpuConvolution* const last = block_.projection;
    if (last == nullptr) return nullptr;
    if (block_.quantizer != nullptr)
      return start_repeated_matmul(last->matmul, reinterpret_cast<const uint8_t*>(band));
    if (last->transform.is_identity())
      return start_convolution(*last,
                               at::from_blob(band, {1, 1, band_pixels(), outputs_[3]}, at::kFloat));
    return [last, band](Range positions, const kernels::Output& out) {
      last->matmul.run(last->transform, band, positions.end, out);
    };
  }

  void run_sample(int64_t sample, Range lines, const Worker& worker) const {
    const int64_t width = outputs_[2];
    std::vector<typename Windows::Line> covered;
    // The ring starts so that the first band's lines end where it does.
    const int64_t turn = expand_ ? ring_ - (top_of(lines.begin + band_ - 1) + reach()) % ring_ : 0;
    const auto input_line = [&](int64_t line) -> const Value* {
      return expand_ ? worker.ring + (line + turn) % ring_ * line_size()
                     : image_.data_ptr<Value>() + (sample * inputs_[1] + line) * line_size();
    };
    int64_t expanded = 0;
    for (int64_t first = lines.begin; first < lines.end; first += band_) {
      const int64_t end = std::min(first + band_, lines.end);
      const int64_t needed = std::min(inputs_[1], top_of(end - 1) + reach());
      for (expanded = std::max(expanded, top_of(first)); expand_ && expanded < needed;) {
        const int64_t place = (expanded + turn) % ring_;
        const int64_t count = std::min(needed - expanded, ring_ - place);
        const int64_t position = (sample * inputs_[1] + expanded) * inputs_[2];
        worker.expand({position, position + count * inputs_[2]},
                      expansion_output(position, worker.ring + place * line_size()));
        expanded += count;
      }
      const int64_t position = (sample * outputs_[1] + first) * width;
      for (int64_t line = first; line < end; ++line) {
        covered.clear();
        for (int64_t tap = 0; tap < kernel_[0]; ++tap) {
          const int64_t read = top_of(line) + tap * geometry_.dilation[0];
          if (read >= 0 && read < inputs_[1])
            covered.push_back({input_line(read), taps_ + tap * kernel_[1] * inputs_[3]});
        }
        filter(covered, position, (line - first) * width, worker.band);
      }
      if (worker.project)
        worker.project({0, (end - first) * width}, output_from(*block_.projection, position));
    }
  }

  kernels::Output expansion_output(int64_t position, Value* to) const {
    kernels::Output out = output_from(*block_.expansion, position);
    if constexpr (kHasFloats) {
      out.y = to;
      return out;
    } else {
      return block_.integers->writing_to(out, to);
    }
  }

  /// Computes the line that starts `offset` pixels into the band at `position`.
  void filter(std::span<const typename Windows::Line> lines, int64_t position, int64_t offset,
              float* band) const {
    const Windows windows = {.lines = lines,
                             .width = inputs_[2],
                             .channels = inputs_[3],
                             .outputs = outputs_[2],
                             .taps = kernel_[1],
                             .stride = geometry_.stride[1],
                             .padding = geometry_.padding[1],
                             .dilation = geometry_.dilation[1],
                             .sums = band + band_pixels() * outputs_[3]};
    uint8_t* const codes = reinterpret_cast<uint8_t*>(band) + offset * outputs_[3];
    if constexpr (kHasFloats) {
      kernels::Output out = output_from(*block_.depthwise, position + offset);
      if (block_.quantizer != nullptr) {
        out.codes = block_.quantizer->output(codes);
      } else if (block_.projection != nullptr) {
        out.y = band + offset * outputs_[3];
      }
      active_kernels().depthwise(windows, out);
    } else {
      active_kernels().depthwise_int16(windows, block_.integers->filter(), codes);
    }
  }

  const ConvolutionBlock& block_;
  const ConvolutionGeometry& geometry_;
  at::IntArrayRef kernel_;
  const at::Tensor& image_;
  at::DimVector inputs_;  ///< This and the next are the depthwise layer's.
  at::DimVector outputs_;
  int64_t band_;      ///< The output lines that are computed together.
  int64_t ring_ = 0;  ///< The expanded lines that are kept.
  at::Tensor memory_;
  const Value* taps_ = nullptr;
  PartialConvolution expand_;
};

void convolve_whole_images(const ConvolutionBlock& block, const at::Tensor& image) {
  const at::Tensor expanded = empty_output(sizes_after(block.expansion, image.sizes()), at::kShort);
  const int64_t channels = expanded.size(-1);
  start_convolution(*block.expansion, image)(
      {0, expanded.numel() / channels},
      block.integers->writing_to(block.expansion->out, expanded.data_ptr<int16_t>()));
  const at::Tensor codes = empty_codes(sizes_after(block.depthwise, expanded.sizes()));
  convolve_depthwise(expanded, block.integers->filter(), block.depthwise->kernel(),
                     block.depthwise->geometry, codes.data_ptr<uint8_t>());
  convolve_on_cpu(*block.projection, codes);
}

}  // namespace

bool is_worth_bands(const ConvolutionBlock& block, at::IntArrayRef image) {
  constexpr int64_t kMinValues = 32 << 10;  // For each thread. Fewer stay in its cache anyway.
  // A band must make up for reading the weights again, and a thread for the lines that its
  // neighbour expands too.
  constexpr int64_t kMinLines = 6;
  const int64_t threads = at::get_num_threads();
  const at::DimVector sizes = sizes_after(block.expansion, image);
  return sizes[1] * sizes[2] >= kernels::kInputsPerPass &&
         c10::multiply_integers(sizes) > threads * kMinValues &&
         sizes[0] * sizes[1] >= threads * kMinLines;
}

void convolve_block(const ConvolutionBlock& block, const at::Tensor& image) {
  if (block.integers == nullptr) return Bands<float>(block, image).run();
  if (is_worth_bands(block, image.sizes())) return Bands<int16_t>(block, image).run();
  convolve_whole_images(block, image);
}

}  // namespace torchsmash
