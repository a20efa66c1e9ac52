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
    if (op["ceil_mode"].toBool() && last < length + (*padding)[axis])
      window.geometry.add_margins(axis, 0, last - room);
  }
  return window;
}

/// What a pooling reads: floats, or the codes that were written for the convolutions beside it.
struct Pooled {
  /// Returns nothing if the kernels cannot read the image.
  static std::optional<Pooled> of(const Operands& op, const Links& links) {
    const at::Tensor x = op[0].toTensor();
    const StaticLink* const link = StaticLink::standing_in(x, links.others);
    if (link == nullptr ? !is_channels_last_image(x) : x.dim() != 4) return std::nullopt;
    const at::Tensor image = link == nullptr ? to_channels_last(x) : link->codes;
    std::optional<Window> window = window_of(op, image);
    if (!window) return std::nullopt;
    return Pooled{image, link, *std::move(window)};
  }

  Computed run(kernels::Pooling pooling, StaticLink* output) const {
    const int64_t channels = image.size(-1);
    const std::vector<float> steps =
        link == nullptr ? std::vector<float>() : link->quantizer(channels).steps();
    if (link != nullptr) pooling.zero_point = link->reader->transform().range.zero_point;
    const auto write = [&](kernels::Output out) {
      out.epilogue.scales = link == nullptr ? nullptr : steps.data();
      pool_on_cpu(image, window.kernel, window.geometry, pooling, out);
    };
    const at::DimVector stored =
        window_sizes(image.sizes(), window.kernel, window.geometry, channels);
    return {1, StaticLink::produce(output, {stored[0], channels, stored[1], stored[2]}, write)};
  }

  at::Tensor image;
  const StaticLink* link;  ///< Null for floats.
  Window window;
};

}  // namespace

Computed run_max_pool(const Graph& body, const Frame& frame, const Links& links) {
  const Operands op(body.nodes[0], frame);
  // These codes have the range of the layers after the pooling.
  if (links.has_codes() && links.output != nullptr && op[0].toTensor().dim() == 4) {
    const at::Tensor& codes = links.input->codes;
    const std::optional<Window> window = window_of(op, codes);
    if (!window) return {};
    return {1, links.output->hold(max_pool_codes(codes, window->kernel, window->geometry))};
  }
  const std::optional<Pooled> x = Pooled::of(op, links);
  if (!x || (x->link != nullptr && !x->link->keeps_order())) return {};
  return x->run({.takes_max = true}, links.output);
}

Computed run_average_pool(const Graph& body, const Frame& frame, const Links& links) {
  const Operands op(body.nodes[0], frame);
  const std::optional<Pooled> x = Pooled::of(op, links);
  if (!x) return {};
  if (const c10::IValue divisor = op["divisor_override"]; divisor.isInt())
    return divisor == 0 ? Computed() : x->run({.divisor = divisor.toInt()}, links.output);
  const auto& [kernel, geometry] = x->window;
  if (std::ranges::max(geometry.padding) == 0 || !op["count_include_pad"].toBool())
    return x->run({}, links.output);
  // The divisor of a partial window would count the padding, but not the overhang.
  if (!geometry.overhang.empty()) return {};
  return x->run({.divisor = c10::multiply_integers(kernel)}, links.output);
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
