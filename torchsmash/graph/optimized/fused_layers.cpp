// Linear layers and convolutions with their epilogues.
#include "torchsmash/graph/optimized/epilogue.h"
#include "torchsmash/weights/dispatch/dispatch.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cpu_block.h"
#include "torchsmash/weights/packed/cpu_windows.h"

namespace torchsmash {
namespace {

/// Returns null unless the weight is packed float32 on the CPU, and nothing observes it.
std::shared_ptr<const PackedWeight> unobserved_packed(const at::Tensor& weight) {
  const Source* source = source_of(weight);
  if (source == nullptr || !source->observer.expired() || !weight.is_cpu() ||
      weight.scalar_type() != at::kFloat)
    return nullptr;
  return source->packed;
}

/// Returns nothing unless the mode pads both ends of each axis alike.
std::optional<std::vector<int64_t>> padding_for(std::string_view mode, at::IntArrayRef kernel,
                                                at::IntArrayRef stride, at::IntArrayRef dilation) {
  std::vector<int64_t> padding(kernel.size());
  if (mode == "valid") return padding;
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    const int64_t both = (kernel[axis] - 1) * dilation[axis];
    if (mode != "same" || both % 2 != 0 || stride[axis] != 1) return std::nullopt;
    padding[axis] = both / 2;
  }
  return padding;
}

std::optional<ConvolutionGeometry> geometry_of(const Operands& layer, at::IntArrayRef x,
                                               const at::Tensor& w) {
  const int64_t axes = w.dim() - 2;
  if (axes < 1 || std::ssize(x) != w.dim() || layer["transposed"] == true) return std::nullopt;
  auto stride = layer.per_axis("stride", axes, 1);
  auto padding = layer.per_axis("padding", axes, 0);
  auto dilation = layer.per_axis("dilation", axes, 1);
  if (const c10::IValue mode = layer["padding"]; mode.isString() && stride && dilation)
    padding = padding_for(mode.toStringView(), w.sizes().slice(2), *stride, *dilation);
  const int64_t groups = layer["groups"].toInt();
  if (!stride || !padding || !dilation || x[1] != groups * w.size(1) || w.numel() == 0 ||
      w.size(0) % groups != 0)
    return std::nullopt;
  return ConvolutionGeometry{*std::move(stride), *std::move(padding), *std::move(dilation), groups};
}

/// The default recipe leaves tiny weights in float, and those belong to the layers with the largest
/// images. Larger ones would cost too much to repack in each call.
bool is_worth_repacking(const at::Tensor& weight, int64_t groups) {
  constexpr int64_t kMaxElements = 4096;
  return is_plain_float(weight) &&
         (weight.numel() <= kMaxElements || is_depthwise(weight.sizes(), groups));
}

/// The first nodes of a fused convolution in one call.
struct Convolution {
  /// Returns nothing if the kernels cannot run the layer on an input of the sizes `x`.
  static std::optional<Convolution> of(const Graph& body, const Frame& frame, at::IntArrayRef x) {
    const Operands layer(body.nodes[0], frame);
    const at::Tensor w = layer[1].toTensor();
    const at::Tensor bias = layer.tensor("bias");
    std::optional<ConvolutionGeometry> geometry = geometry_of(layer, x, w);
    if (!geometry || !suits_cpu_kernels(w.sizes(), geometry->groups) ||
        (bias.defined() && !is_float_vector(bias, w.size(0))))
      return std::nullopt;
    const std::shared_ptr<const PackedWeight> packed = unobserved_packed(w);
    if (packed == nullptr ? !is_worth_repacking(w, geometry->groups)
                          : packed->axes() != matrix_axes(w.dim(), 0))
      return std::nullopt;
    at::DimVector sizes(x);
    std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
    sizes = window_sizes(sizes, w.sizes().slice(2), *geometry, w.size(0));
    if (c10::multiply_integers(sizes) == 0) return std::nullopt;
    std::rotate(sizes.begin() + 1, sizes.end() - 1, sizes.end());
    Convolution result = {w, packed, *std::move(geometry), EpilogueBuilder(sizes, 1, bias)};
    result.epilogue.take_steps(body, frame);
    return result;
  }

  kernels::Output output(const at::Tensor& y) const {
    return epilogue.output({0, weight.size(0)}, y);
  }

  std::optional<CpuConvolution> writing_to(const at::Tensor& y) const {
    if (packed == nullptr) return CpuConvolution::of_floats(weight, geometry, output(y));
    return packed->as_convolution(geometry, output(y));
  }

  void count_call() const {
    if (packed != nullptr) ++packed->calls().fused;
  }

  at::Tensor weight;
  std::shared_ptr<const PackedWeight> packed;  ///< Null for a small float weight.
  ConvolutionGeometry geometry;
  EpilogueBuilder epilogue;
};

}  // namespace

Computed run_linear(const Graph& body, const Frame& frame, SharedQuantization* shared) {
  const Node& node = body.nodes[0];
  const Operands layer(node, frame);
  const at::Tensor x = layer[input_place(node)].toTensor();
  const at::Tensor w = layer[weight_place(node)].toTensor();
  const std::optional<MatrixView> view = as_matrix_view(w);
  if (!view || !is_plain_float(x) || x.dim() == 0) return {};
  const bool has_addend = node.op == "addmm";
  if ((has_addend || node.op == "mm") && x.dim() != 2) return {};
  if (has_addend && !(layer["alpha"].toScalar().equal(1) && layer["beta"].toScalar().equal(1)))
    return {};
  const int64_t input_axis = node.op == "linear" ? 1 : 0;
  const int64_t output_axis = view->transposed ? input_axis : 1 - input_axis;
  const Range rows = view->ranges.at(output_axis);
  const std::shared_ptr<const PackedWeight> packed = unobserved_packed(view->weight);
  const at::Tensor bias = layer.tensor(has_addend ? "self" : "bias");
  if (packed == nullptr || packed->axes()[0] != output_axis ||
      w.size(input_axis) != packed->columns() || x.size(-1) != packed->columns() ||
      rows.begin == rows.end || (bias.defined() && !is_float_vector(bias, rows.end - rows.begin)))
    return {};
  at::DimVector sizes(x.sizes());
  sizes.back() = rows.end - rows.begin;
  EpilogueBuilder epilogue(sizes, x.dim() - 1, bias);
  epilogue.take_steps(body, frame);
  ++packed->calls().fused;
  at::Tensor y = epilogue.empty_result();
  packed->multiply_into(x.contiguous(), epilogue.output(rows, y),
                        shared == nullptr ? nullptr : &shared->input);
  return {epilogue.nodes(), std::move(y)};
}

Computed run_convolution(const Graph& body, const Frame& frame, SharedQuantization* /*shared*/) {
  const at::Tensor x = Operands(body.nodes[0], frame)[0].toTensor();
  const std::optional<Convolution> layer =
      is_plain_float(x) ? Convolution::of(body, frame, x.sizes()) : std::nullopt;
  if (!layer) return {};
  at::Tensor y = layer->epilogue.empty_result();
  if (const std::optional<CpuConvolution> ready = layer->writing_to(y)) {
    convolve_on_cpu(*ready, to_channels_last(x));
  } else {
    layer->packed->convolve_into(to_channels_last(x), layer->geometry, layer->output(y));
  }
  layer->count_call();
  return {layer->epilogue.nodes(), std::move(y)};
}

Computed run_convolution_block(const Graph& body, const Frame& frame,
                               SharedQuantization* /*shared*/) {
  // A fused convolution's input is its first operand.
  const at::Tensor x = frame.read(body.nodes[0].operands[0]).toTensor();
  if (!is_plain_float(x) || x.dim() != 4) return {};
  const size_t count = body.nodes.size();
  const size_t middle = is_grouped(body.nodes[0].bodies[0].nodes[0]) ? 0 : 1;
  std::vector<Convolution> layers;
  for (const Node& node : body.nodes) {
    const at::IntArrayRef sizes = layers.empty() ? x.sizes() : layers.back().epilogue.sizes();
    if (layers.size() == middle && !is_worth_a_block({sizes[0], sizes[2], sizes[3], sizes[1]}))
      return {};
    const Graph& inner = node.bodies[0];
    const Frame operands(
        inner, c10::fmap(node.operands, [&](const Operand& one) { return frame.read(one); }));
    std::optional<Convolution> layer = Convolution::of(inner, operands, sizes);
    if (!layer || layer->epilogue.nodes() < inner.nodes.size()) return {};
    layers.push_back(*std::move(layer));
  }
  at::Tensor y = layers.back().epilogue.empty_result();
  std::vector<CpuConvolution> ready;
  for (size_t i = 0; i < count; ++i) {
    std::optional<CpuConvolution> layer = layers[i].writing_to(i + 1 == count ? y : at::Tensor());
    if (!layer || (i == middle && !(layer->is_depthwise() && layer->transform.is_identity())) ||
        (i > middle && !layer->is_pointwise()))
      return {};
    ready.push_back(*std::move(layer));
  }
  convolve_block({middle > 0 ? ready.data() : nullptr, &ready[middle],
                  middle + 1 < count ? &ready.back() : nullptr},
                 to_channels_last(x));
  for (const Convolution& layer : layers) layer.count_call();
  return {count, std::move(y)};
}

}  // namespace torchsmash
