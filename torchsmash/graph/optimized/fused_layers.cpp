// Linear layers and convolutions with their epilogues.
#include "torchsmash/graph/optimized/epilogue.h"
#include "torchsmash/weights/dispatch/dispatch.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cpu_block.h"
#include "torchsmash/weights/packed/cpu_windows.h"

namespace torchsmash {
namespace {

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
    // The layer points into the epilogue's vectors, whose elements stay in place when they move.
    if (packed == nullptr) {
      result.ready.emplace(CpuConvolution::of_floats(w, result.geometry, result.output({})));
    } else if (auto ready = packed->as_convolution(result.geometry, result.output({}))) {
      result.ready.emplace(*std::move(ready));
    }
    return result;
  }

  kernels::Output output(const at::Tensor& y) const {
    return epilogue.output({0, weight.size(0)}, y);
  }

  /// Returns the layer's input `x` as the kernel reads it, or an undefined tensor if it cannot.
  at::Tensor image_of(const at::Tensor& x, const Links& links) const {
    if (links.has_codes() && packed != nullptr && links.input->serves(*packed))
      return links.input->codes;
    return is_plain_float(x) ? to_channels_last(x) : at::Tensor();
  }

  at::Tensor run(const at::Tensor& image, StaticLink* link) {
    count_call();
    if (!ready) {
      at::Tensor y = epilogue.empty_result();
      packed->convolve_into(image, geometry, output(y));
      return y;
    }
    return produce(link, [&] { convolve_on_cpu(*ready, image); });
  }

  /// Returns the result of `compute`, which writes to the outputs of `ready`.
  at::Tensor produce(StaticLink* link, c10::function_ref<void()> compute) {
    return StaticLink::produce(link, epilogue.sizes(), [&](const auto& floats, const auto& codes) {
      ready->out.y = floats.defined() ? floats.template data_ptr<float>() : nullptr;
      ready->out.codes = codes;
      compute();
    });
  }

  /// Returns the input that `write(link)` produces, as codes if the layer reads those.
  at::Tensor input_from(c10::function_ref<at::Tensor(StaticLink*)> write) const {
    StaticLink link;
    link.reader = packed;
    const at::Tensor y = write(packed != nullptr && packed->reads_codes() ? &link : nullptr);
    return link.codes.defined() ? link.codes : to_channels_last(y);
  }

  void count_call() const {
    if (packed != nullptr) ++packed->calls().fused;
  }

  at::Tensor weight;
  std::shared_ptr<const PackedWeight> packed;  ///< Null for a small float weight.
  ConvolutionGeometry geometry;
  EpilogueBuilder epilogue;
  std::optional<CpuConvolution> ready = {};  ///< Absent for a weight with low-rank factors.
};

bool is_image(const at::Tensor& x, const Links& links) {
  return links.has_codes() || is_plain_float(x);
}

Frame frame_of(const Node& fused, const Frame& outer) {
  return {fused.bodies[0],
          c10::fmap(fused.operands, [&](const Operand& one) { return outer.read(one); })};
}

/// Returns nothing unless the kernels can run the whole of a fused convolution within another node.
std::optional<Convolution> inner_convolution(const Node& fused, const Frame& outer,
                                             at::IntArrayRef x) {
  std::optional<Convolution> layer = Convolution::of(fused.bodies[0], frame_of(fused, outer), x);
  if (layer && layer->epilogue.nodes() < fused.bodies[0].nodes.size()) layer.reset();
  return layer;
}

/// Runs layers of which each alone reads the one before.
at::Tensor run_in_turn(std::span<Convolution> layers, at::Tensor image, StaticLink* output) {
  for (size_t i = 0; i + 1 < layers.size(); ++i)
    image = layers[i + 1].input_from([&](StaticLink* link) { return layers[i].run(image, link); });
  return layers.back().run(image, output);
}

/// Whether `convolve_block` takes the layers.
bool form_a_block(std::span<const Convolution> layers, size_t middle) {
  if (layers[0].weight.dim() != 4 ||
      !std::ranges::all_of(layers, [](const Convolution& one) { return one.ready.has_value(); }))
    return false;
  const CpuConvolution& depthwise = *layers[middle].ready;
  return depthwise.is_depthwise() && depthwise.transform.is_identity() &&
         (middle + 1 == layers.size() || layers.back().ready->is_pointwise());
}

at::Tensor run_block(std::span<Convolution> layers, size_t middle, const at::Tensor& image,
                     StaticLink* output) {
  if (!form_a_block(layers, middle)) return run_in_turn(layers, image, output);
  Convolution& last = layers.back();
  ConvolutionBlock block = {middle > 0 ? &*layers[0].ready : nullptr, &*layers[middle].ready,
                            middle + 1 < layers.size() ? &*last.ready : nullptr};
  std::optional<StaticQuantizer> quantizer;
  std::optional<IntegerDepthwise> integers;
  if (block.projection != nullptr && last.packed != nullptr && last.packed->reads_codes()) {
    block.quantizer = &quantizer.emplace(last.packed->transform(), last.weight.size(1));
    if (block.expansion != nullptr)
      integers = IntegerDepthwise::between(*block.expansion, *block.depthwise, *quantizer);
    if (integers) block.integers = &*integers;
  }
  if (!integers && !is_worth_bands(block, image.sizes())) return run_in_turn(layers, image, output);
  for (const Convolution& layer : layers) layer.count_call();
  return last.produce(output, [&] {
    convolve_block(block, image);
    if (block.quantizer != nullptr && block.quantizer->has_nan())
      convolve_block({block.expansion, block.depthwise, block.projection}, image);
  });
}

}  // namespace

Computed run_linear(const Graph& body, const Frame& frame, const Links& links) {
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
                        links.shared == nullptr ? nullptr : &links.shared->input);
  return {epilogue.nodes(), std::move(y)};
}

Computed run_convolution(const Graph& body, const Frame& frame, const Links& links) {
  const at::Tensor x = Operands(body.nodes[0], frame)[0].toTensor();
  std::optional<Convolution> layer =
      is_image(x, links) ? Convolution::of(body, frame, x.sizes()) : std::nullopt;
  const at::Tensor image = layer ? layer->image_of(x, links) : at::Tensor();
  if (!layer || !image.defined()) return {};
  const size_t nodes = layer->epilogue.nodes();
  return {nodes, layer->run(image, nodes == body.nodes.size() ? links.output : nullptr)};
}

Computed run_convolution_block(const Graph& body, const Frame& frame, const Links& links) {
  // A fused convolution's input is its first operand.
  const at::Tensor x = frame.read(body.nodes[0].operands[0]).toTensor();
  if (!is_image(x, links)) return {};
  std::vector<Convolution> layers;
  layers.reserve(body.nodes.size());
  for (const Node& node : body.nodes) {
    std::optional<Convolution> layer =
        inner_convolution(node, frame, layers.empty() ? x.sizes() : layers.back().epilogue.sizes());
    if (!layer) return {};
    layers.push_back(*std::move(layer));
  }
  const at::Tensor image = layers[0].image_of(x, links);
  if (!image.defined()) return {};
  const size_t middle = is_grouped(body.nodes[0].bodies[0].nodes[0]) ? 0 : 1;
  return {layers.size(), run_block(layers, middle, image, links.output)};
}

Computed run_gated_convolution(const Graph& body, const Frame& frame, const Links& links) {
  const Node& product = body.nodes[0];
  const std::optional<Gate> gate =
      Gate::of(Operands(product.bodies[0].nodes[0], frame_of(product, frame)));
  if (!gate) return {};
  std::optional<Convolution> layer = inner_convolution(body.nodes[1], frame, gate->image.sizes());
  if (!layer) return {};
  if (!layer->ready || !layer->ready->is_pointwise() || layer->ready->matmul.is_static()) {
    const auto write = [&](StaticLink* link) { return gate->apply(link); };
    return {2, layer->run(layer->input_from(write), links.output)};
  }
  layer->count_call();
  const at::Tensor image = to_channels_last(gate->image);
  return {2, layer->produce(links.output,
                            [&] { convolve_gated(*layer->ready, image, gate->factors); })};
}

}  // namespace torchsmash
