// Linear layers and convolutions with their epilogues.
#include "torchsmash/graph/optimized/convolution_plan.h"
#include "torchsmash/graph/optimized/fused_operation.h"
#include "torchsmash/weights/dispatch/dispatch.h"

namespace torchsmash {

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
  const at::Tensor& x = frame[body.inputs[0]].toTensor();
  if (!links.has_codes() && !is_plain_float(x)) return {};
  return ConvolutionPlan::with(body, frame, x.sizes(), links, [&](ConvolutionPlan& plan) {
    const at::Tensor image = plan.first().image_of(x, links);
    if (!image.defined()) return Computed();
    StaticLink* const output = plan.nodes() == body.nodes.size() ? links.output : nullptr;
    FusedConvolution& layer = plan.first();
    if (links.shared == nullptr || !layer.ready || !image.is_floating_point())
      return Computed{plan.nodes(), plan.run(image, output)};
    layer.count_call();
    return Computed{plan.nodes(), layer.produce(output, [&] {
                      links.shared->input.convolve(*layer.ready, image);
                    })};
  });
}

Computed run_gated_convolution(const Graph& body, const Frame& frame, const Links& links) {
  const Node& product = body.nodes[0];
  const std::optional<Gate> gate =
      Gate::of(Operands(product.bodies[0].nodes[0], frame_of(product, frame)));
  if (!gate) return {};
  const Graph& chain = body.nodes[1].bodies[0];
  const auto run = [&](ConvolutionPlan& plan) -> Computed {
    if (plan.nodes() < chain.nodes.size()) return {};
    FusedConvolution& layer = plan.first();
    if (!layer.ready || !layer.ready->is_pointwise() || layer.ready->matmul.is_static()) {
      const auto write = [&](StaticLink* link) { return gate->apply(link); };
      return {2, layer.run(layer.input_from(write), links.output)};
    }
    layer.count_call();
    const at::Tensor image = to_channels_last(gate->image);
    return {2, layer.produce(links.output,
                             [&] { convolve_gated(*layer.ready, image, gate->factors); })};
  };
  return ConvolutionPlan::with(chain, frame_of(body.nodes[1], frame), gate->image.sizes(), links,
                               run);
}

}  // namespace torchsmash
