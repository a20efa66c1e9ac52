#include "torchsmash/weights/packed/cpu_windows.h"

#include <c10/util/accumulate.h>

#include "torchsmash/device/cpu_kernels.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/output_memory.h"

namespace torchsmash {
namespace {

/// Slides a kernel over an image, a line of outputs at a time.
template <typename Value>
class Sweep {
 public:
  using Windows = kernels::WindowsOf<Value>;

  Sweep(const at::Tensor& image, const Value* weights, at::IntArrayRef kernel,
        const ConvolutionGeometry& geometry)
      : x_(image.data_ptr<Value>()),
        weights_(weights),
        image_(image.sizes()),
        kernel_(kernel),
        geometry_(geometry),
        outputs_(window_sizes(image_, kernel, geometry, image_.back())) {}

  /// Calls `visit(windows, first_output)` on LibTorch's threads.
  void run(c10::function_ref<void(const Windows&, int64_t)> visit) const {
    constexpr int64_t kMaxOutputs = 256;  // A long line is cut up, so that threads can share it.
    const int64_t length = outputs_[kernel_.size()];
    const int64_t pieces = kernels::divide_up(length, kMaxOutputs);
    const int64_t lines =
        c10::multiply_integers(at::IntArrayRef(outputs_).slice(0, kernel_.size()));
    const int64_t cost = length / pieces * image_.back() * c10::multiply_integers(kernel_) / 4;
    for_rows(lines * pieces, cost, [&](int64_t piece, int64_t end) {
      std::vector<typename Windows::Line> covered;
      std::vector<float> sums(std::is_same_v<Value, int16_t> ? 0 : kernels::kStrip * image_.back());
      for (; piece < end; ++piece) {
        const int64_t first = piece % pieces * kMaxOutputs;
        cover(piece / pieces, covered);
        visit({.lines = covered,
               .width = image_[kernel_.size()],
               .channels = image_.back(),
               .outputs = std::min(kMaxOutputs, length - first),
               .taps = kernel_.back(),
               .stride = geometry_.stride.back(),
               .padding = geometry_.padding.back() - first * geometry_.stride.back(),
               .dilation = geometry_.dilation.back(),
               .sums = sums.data()},
              piece / pieces * length + first);
      }
    });
  }

 private:
  /// Lists the image's lines that the windows of an output line cover.
  void cover(int64_t output_line, std::vector<typename Windows::Line>& covered) const {
    covered.clear();
    const size_t outer_axes = kernel_.size() - 1;
    const int64_t channels = image_.back();
    for (int64_t taps = c10::multiply_integers(kernel_.slice(0, outer_axes)), i = 0; i < taps;
         ++i) {
      int64_t offset = 0;
      int64_t stride = image_[kernel_.size()] * channels;
      int64_t line = output_line;
      bool is_inside = true;
      for (int64_t axis = std::ssize(kernel_) - 2, tap = i; axis >= 0; tap /= kernel_[axis--]) {
        const int64_t place = line % outputs_[1 + axis] * geometry_.stride[axis] -
                              geometry_.padding[axis] +
                              tap % kernel_[axis] * geometry_.dilation[axis];
        is_inside = is_inside && place >= 0 && place < image_[1 + axis];
        offset += place * stride;
        stride *= image_[1 + axis];
        line /= outputs_[1 + axis];
      }
      if (is_inside)
        covered.push_back(
            {x_ + line * stride + offset,
             weights_ == nullptr ? nullptr : weights_ + i * kernel_.back() * channels});
    }
  }

  const Value* x_;
  const Value* weights_;
  at::IntArrayRef image_;
  at::IntArrayRef kernel_;
  const ConvolutionGeometry& geometry_;
  at::DimVector outputs_;
};

}  // namespace

at::DimVector window_sizes(at::IntArrayRef image, at::IntArrayRef kernel,
                           const ConvolutionGeometry& geometry, int64_t channels) {
  at::DimVector sizes = {image[0]};
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    const int64_t reach = (kernel[axis] - 1) * geometry.dilation[axis] + 1;
    const int64_t room = geometry.padded(axis, image[1 + axis]) - reach;
    sizes.push_back(room < 0 ? 0 : room / geometry.stride[axis] + 1);
  }
  sizes.push_back(channels);
  return sizes;
}

void convolve_depthwise(const at::Tensor& image, const float* weights, at::IntArrayRef kernel,
                        const ConvolutionGeometry& geometry, const kernels::Output& out) {
  Sweep(image, weights, kernel, geometry).run([&](const kernels::Windows& windows, int64_t first) {
    active_kernels().depthwise(windows, out.narrowed(out.rows, first));
  });
}

void convolve_depthwise(const at::Tensor& image, const kernels::IntegerFilter& filter,
                        at::IntArrayRef kernel, const ConvolutionGeometry& geometry,
                        uint8_t* codes) {
  Sweep<int16_t>(image, filter.weights, kernel, geometry)
      .run([&](const auto& windows, int64_t first) {
        active_kernels().depthwise_int16(windows, filter, codes + first * filter.channels);
      });
}

void pool_on_cpu(const at::Tensor& image, at::IntArrayRef kernel,
                 const ConvolutionGeometry& geometry, const kernels::Pooling& pooling,
                 const kernels::Output& out) {
  const auto sweep = [&]<typename Value>(const auto& pool) {
    Sweep<Value>(image, nullptr, kernel, geometry).run([&](const auto& windows, int64_t first) {
      pool(windows, pooling, out.narrowed(out.rows, first));
    });
  };
  if (image.is_floating_point()) return sweep.operator()<float>(active_kernels().pool_floats);
  sweep.operator()<uint8_t>(active_kernels().pool_codes);
}

at::Tensor global_average_on_cpu(const at::Tensor& image) {
  constexpr int64_t kPiece = 32;  // So many pixels are summed first, while they are in the cache.
  const int64_t channels = image.size(-1);
  const int64_t pixels = image.numel() / image.size(0) / channels;
  const int64_t pieces = kernels::divide_up(pixels, kPiece);
  const at::Tensor sums = empty_output({image.size(0) * pieces, channels});
  const float* const x = image.data_ptr<float>();
  auto* const partial = sums.data_ptr<float>();
  for_rows(sums.size(0), kPiece * channels, [&](int64_t piece, int64_t end) {
    for (; piece < end; ++piece) {
      const int64_t first = piece % pieces * kPiece;
      active_kernels().sum_rows(x + (piece / pieces * pixels + first) * channels,
                                std::min(kPiece, pixels - first), channels, 1,
                                partial + piece * channels);
    }
  });
  at::Tensor means = empty_output({image.size(0), channels});
  for (int64_t sample = 0; sample < image.size(0); ++sample) {
    active_kernels().sum_rows(partial + sample * pieces * channels, pieces, channels,
                              1 / static_cast<float>(pixels), row_of<float>(means, sample));
  }
  return means;
}

void scale_pixels(const at::Tensor& image, const at::Tensor& factors, kernels::Range some,
                  const kernels::Output& out) {
  const int64_t channels = image.size(-1);
  const int64_t pixels = image.numel() / factors.numel();
  for (int64_t first = some.begin, count = 0; first < some.end; first += count) {
    count = std::min(some.end - first, pixels - first % pixels);
    kernels::Output part = out.narrowed(out.rows, first - some.begin);
    part.epilogue.scales = factors.data_ptr<float>() + first / pixels * channels;
    active_kernels().apply_epilogue({image.data_ptr<float>() + first * channels, channels}, count,
                                    part);
  }
}

void scale_channels_on_cpu(const at::Tensor& image, const at::Tensor& factors,
                           const kernels::Output& out) {
  for_rows(image.numel() / image.size(-1), image.size(-1), [&](int64_t first, int64_t end) {
    scale_pixels(image, factors, {first, end}, out.narrowed(out.rows, first));
  });
}

void join_channels_on_cpu(at::TensorList images, const kernels::Output& out) {
  constexpr int64_t kPixels = 32;  // So many outputs stay in the cache until all parts are in.
  for_rows(images[0].numel() / images[0].size(1), out.stride, [&](int64_t first, int64_t end) {
    for (; first < end; first += kPixels) {
      kernels::Range rows;
      for (const at::Tensor& image : images) {
        const int64_t channels = image.size(1);
        rows = {rows.end, rows.end + channels};
        active_kernels().apply_epilogue(
            {static_cast<const float*>(image.const_data_ptr()) + first * channels, channels},
            std::min(kPixels, end - first), out.narrowed(rows, first));
      }
    }
  });
}

}  // namespace torchsmash
