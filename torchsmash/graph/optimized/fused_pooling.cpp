// Pooling of channels-last images.
#include <ATen/ATen.h>

#include "torchsmash/graph/optimized/fused_kernels.h"
#include "torchsmash/weights/packed/cpu_convolution.h"
#include "torchsmash/weights/packed/cpu_windows.h"

namespace torchsmash {
namespace {

struct Window {
  std::vector<int64_t> kernel;
  ConvolutionGeometry geometry;
};

/// Returns nothing for a window that LibTorch refuses.
std::optional<Window> window_of(const Operands& op, const at::Tensor& image) {
  const auto kernel = op.per_axis("kernel_size", 2, 1);
  const auto stride = op["stride"].toListRef().empty() ? kernel : op.per_axis("stride", 2, 1);
  const auto padding = op.per_axis("padding", 2, 0);
  const auto dilation =
      op["dilation"].isNone() ? std::vector<int64_t>{1, 1} : op.per_axis("dilation", 2, 1);
  if (!kernel || !stride || !padding || !dilation || image.numel() == 0) return std::nullopt;
  Window window = {*kernel, {*stride, *padding, *dilation}};
  for (size_t axis = 0; axis < 2; ++axis) {
    const int64_t length = image.sizes()[1 + axis];
    const int64_t step = (*stride)[axis];
    const int64_t room =
        window.geometry.padded(axis, length) - ((*kernel)[axis] - 1) * (*dilation)[axis] - 1;
    if (room < 0 || 2 * (*padding)[axis] > (*kernel)[axis]) return std::nullopt;
    // `ceil_mode` adds a partial window, unless that would start after the image.
    const int64_t last = kernels::round_up(room, step);
    if (!op["ceil_mode"].toBool() || last == room || last >= length + (*padding)[axis]) continue;
    window.geometry.overhang.resize(2);
    window.geometry.overhang[axis] = last - room;
  }
  return window;
}

}  // namespace

Computed run_max_pool(const Graph& body, const Frame& frame, const Links& links) {
  const Operands op(body.nodes[0], frame);
  const at::Tensor x = op[0].toTensor();
  const bool pools_codes = links.has_codes() && links.output != nullptr && x.dim() == 4;
  if (!pools_codes && !is_channels_last_image(x)) return {};
  const at::Tensor image = pools_codes ? links.input->codes : to_channels_last(x);
  const std::optional<Window> window = window_of(op, image);
  if (!window) return {};
  const auto& [kernel, geometry] = *window;
  if (!pools_codes) return {1, max_pool_on_cpu(image, kernel, geometry).movedim(-1, 1)};
  return {1, links.output->hold(max_pool_codes(image, kernel, geometry))};
}

// It is a depthwise convolution whose weights are all equal.
Computed run_average_pool(const Graph& body, const Frame& frame, const Links& links) {
  const Operands op(body.nodes[0], frame);
  if (!is_channels_last_image(op[0]) || !op["divisor_override"].isNone()) return {};
  const at::Tensor image = to_channels_last(op[0].toTensor());
  const std::optional<Window> window = window_of(op, image);
  if (!window) return {};
  const bool has_padding = std::ranges::max(window->geometry.padding) > 0;
  if ((has_padding && !op["count_include_pad"].toBool()) || !window->geometry.overhang.empty())
    return {};
  const int64_t channels = image.size(-1);
  const int64_t taps = c10::multiply_integers(window->kernel);
  constexpr int64_t kMaxPixels = 64;  // The weights of a larger window would cost too much.
  if (taps > kMaxPixels) return {};
  const std::vector weights(taps * channels, 1 / static_cast<float>(taps));
  const auto write = [&](const at::Tensor& floats, const kernels::CodeOutput& codes) {
    convolve_depthwise(image, weights.data(), window->kernel, window->geometry,
                       {.rows = {0, channels},
                        .y = floats.defined() ? floats.data_ptr<float>() : nullptr,
                        .stride = channels,
                        .codes = codes});
  };
  const at::DimVector stored =
      window_sizes(image.sizes(), window->kernel, window->geometry, channels);
  return {1, StaticLink::produce(links.output, {stored[0], channels, stored[1], stored[2]}, write)};
}

Computed run_global_average(const Graph& body, const Frame& frame, const Links& /*links*/) {
  const Operands op(body.nodes[0], frame);
  const bool is_mean = op.node().op == "mean";
  if (!is_channels_last_image(op[0]) || !op["dtype"].isNone() || !op[1].isList()) return {};
  std::vector<int64_t> numbers =
      c10::fmap(op[1].toListRef(), [](const c10::IValue& one) { return one.toInt(); });
  for (int64_t& axis : numbers) axis += is_mean && axis < 0 ? 4 : 0;
  std::ranges::sort(numbers);
  if (numbers != (is_mean ? std::vector<int64_t>{2, 3} : std::vector<int64_t>{1, 1})) return {};
  const at::Tensor means = global_average_on_cpu(to_channels_last(op[0].toTensor()));
  return {1, op["keepdim"] == false ? means : means.view({means.size(0), means.size(1), 1, 1})};
}

}  // namespace torchsmash
