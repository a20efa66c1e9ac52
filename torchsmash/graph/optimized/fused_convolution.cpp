#include "torchsmash/graph/optimized/fused_convolution.h"

#include "torchsmash/graph/optimized/padding_folding.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cpu_windows.h"
#include "torchsmash/weights/packed/merged_groups.h"

namespace torchsmash {
namespace {

/// Each of these two adds to the geometry's padding, and returns false if the kernels cannot.
bool pad_by_mode(ConvolutionGeometry& geometry, std::string_view mode, at::IntArrayRef kernel) {
  if (mode == "valid") return true;
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    if (mode != "same" || geometry.stride[axis] != 1) return false;
    const int64_t both = (kernel[axis] - 1) * geometry.dilation[axis];
    geometry.add_margins(axis, both / 2, both - both / 2);
  }
  return true;
}

bool pad_by_margins(ConvolutionGeometry& geometry, const c10::IValue& list) {
  const std::vector<int64_t> margins = list.isNone() ? std::vector<int64_t>() : list.toIntVector();
  const size_t axes = geometry.padding.size();
  if (margins.size() % 2 != 0 || margins.size() > 2 * axes ||
      std::ranges::any_of(margins, [](int64_t one) { return one < 0; }))
    return false;
  for (size_t i = 0; i < margins.size(); i += 2)
    geometry.add_margins(axes - 1 - i / 2, margins[i], margins[i + 1]);
  return true;
}

std::optional<ConvolutionGeometry> geometry_of(const Operands& layer, at::IntArrayRef x,
                                               const at::Tensor& w) {
  const int64_t axes = w.dim() - 2;
  if (axes < 1 || std::ssize(x) != w.dim() || layer["transposed"] == true) return std::nullopt;
  const c10::IValue mode = layer["padding"];
  auto stride = layer.per_axis("stride", axes, 1);
  auto padding = mode.isString() ? std::vector<int64_t>(axes) : layer.per_axis("padding", axes, 0);
  auto dilation = layer.per_axis("dilation", axes, 1);
  const int64_t groups = layer["groups"].toInt();
  if (!stride || !padding || !dilation || x[1] != groups * w.size(1) || w.numel() == 0 ||
      w.size(0) % groups != 0 || c10::multiply_integers(x) == 0)
    return std::nullopt;
  ConvolutionGeometry geometry = {*std::move(stride), *std::move(padding), *std::move(dilation),
                                  groups};
  if ((mode.isString() && !pad_by_mode(geometry, mode.toStringView(), w.sizes().slice(2))) ||
      !pad_by_margins(geometry, layer[kMarginsArgument]))
    return std::nullopt;
  return geometry;
}

/// The default recipe leaves tiny weights in float, and those belong to the layers with the largest
/// images. A packed copy of a larger one would cost too much.
bool is_worth_repacking(const at::Tensor& weight, int64_t groups) {
  constexpr int64_t kMaxElements = 4096;
  return is_plain_float(weight) &&
         (weight.numel() <= kMaxElements || is_depthwise(weight.sizes(), groups));
}

}  // namespace

std::optional<FusedConvolution> FusedConvolution::of(const Graph& body, const Frame& frame,
                                                     at::IntArrayRef x, const Links& links) {
  const Operands layer(body.nodes[0], frame);
  const at::Tensor w = layer[1].toTensor();
  const at::Tensor bias = layer.tensor("bias");
  std::optional<ConvolutionGeometry> geometry = geometry_of(layer, x, w);
  if (!geometry || (bias.defined() && !is_float_vector(bias, w.size(0)))) return std::nullopt;
  const std::shared_ptr<const PackedWeight> packed = unobserved_packed(w);
  if (packed == nullptr ? !is_worth_repacking(w, geometry->groups)
                        : packed->axes() != matrix_axes(w.dim(), 0))
    return std::nullopt;
  std::shared_ptr<const PackedWeight> merged;
  if (packed != nullptr && packed->reads_codes())
    merged = with_merged_groups(*packed, geometry->groups);
  if (!suits_cpu_kernels(w.sizes(), geometry->groups)) return std::nullopt;
  at::DimVector sizes(x);
  std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
  sizes = window_sizes(sizes, w.sizes().slice(2), *geometry, w.size(0));
  if (c10::multiply_integers(sizes) == 0) return std::nullopt;
  std::rotate(sizes.begin() + 1, sizes.end() - 1, sizes.end());
  FusedConvolution result = {packed.get(), merged, *std::move(geometry),
                             EpilogueBuilder(sizes, 1, bias)};
  result.epilogue.take_steps(body, frame, 1, links.others);
  // The layer points into the epilogue's vectors, whose elements stay in place when they move.
  if (packed == nullptr) {
    result.ready.emplace(CpuConvolution::of_floats(w, result.geometry, result.output({})));
  } else if (auto ready =
                 (merged ? merged : packed)->as_convolution(result.geometry, result.output({}))) {
    result.ready.emplace(*std::move(ready));
  } else if (!result.geometry.overhang.empty()) {
    return std::nullopt;
  }
  return result;
}

kernels::Output FusedConvolution::output(const at::Tensor& y) const {
  return epilogue.output({0, epilogue.sizes()[1]}, y);
}

bool FusedConvolution::set_residual(const c10::IValue& given, const Links& links) {
  if (!epilogue.set_residual(given, links.others)) return false;
  if (ready) ready->out.epilogue = output({}).epilogue;
  return true;
}

at::Tensor FusedConvolution::image_of(const at::Tensor& x, const Links& links) const {
  if (links.has_codes() && packed != nullptr && links.input->serves(*packed))
    return links.input->codes;
  return is_plain_float(x) ? to_channels_last(x) : at::Tensor();
}

at::Tensor FusedConvolution::input_from(c10::function_ref<at::Tensor(StaticLink*)> write) const {
  StaticLink link;
  link.reader = packed;
  const at::Tensor y = write(reads_codes() ? &link : nullptr);
  return link.codes.defined() ? link.codes : to_channels_last(y);
}

at::Tensor FusedConvolution::run(const at::Tensor& image, StaticLink* link) {
  count_call();
  if (ready) return produce(link, [&] { convolve_on_cpu(*ready, image); });
  at::Tensor y = epilogue.empty_result();
  packed->convolve_into(image, geometry, output(y));
  return y;
}

at::Tensor FusedConvolution::produce(StaticLink* link, c10::function_ref<void()> compute) {
  return StaticLink::produce(link, epilogue.sizes(), [&](const kernels::Output& out) {
    const kernels::Output unbound = ready->out;
    ready->out.y = out.y;
    ready->out.codes = out.codes;
    compute();
    ready->out = unbound;
  });
}

void FusedConvolution::count_call() const {
  if (packed != nullptr) ++packed->calls().fused;
}

}  // namespace torchsmash
