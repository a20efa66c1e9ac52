#include "torchsmash/weights/packed/packed_weight.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>

#include <mutex>
#include <unordered_map>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/parallel.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/format/stored_rows.h"
#include "torchsmash/weights/packed/cpu_convolution.h"
#include "torchsmash/weights/packed/cpu_static.h"
#include "torchsmash/weights/packed/cpu_windows.h"
#include "torchsmash/weights/packed/output_memory.h"
#include "torchsmash/weights/packed/repacking.h"
#include "torchsmash/weights/packed/shared_input.h"
#include "torchsmash/weights/packed/weight_memory.h"

namespace torchsmash {
namespace {

using kernels::divide_up;
using kernels::PanelLayout;

at::Tensor as_type(const at::Tensor& tensor, at::ScalarType type) {
  return tensor.scalar_type() == type ? tensor : tensor.to(type);
}

at::Tensor as_contiguous_float(const at::Tensor& tensor) {
  return tensor.defined() ? as_type(tensor, at::kFloat).contiguous() : tensor;
}

/// A layer's bias plus the weight's own constants for its rows. Either may be undefined.
at::Tensor total_bias(const at::Tensor& bias, const at::Tensor& constants, Range rows) {
  if (!constants.defined()) return bias;
  const at::NoGradGuard no_grad;
  const at::Tensor own = constants.slice(0, rows.begin, rows.end);
  return bias.defined() ? own + bias : own;
}

const float* floats_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<float>() : nullptr;
}

/// Adds a weight's constant outputs, if it has any, to the bias of `out`. The result holds the
/// sums.
at::Tensor add_constants(const at::Tensor& constants, kernels::Output& out) {
  if (!constants.defined()) return {};
  at::Tensor result = empty_output({out.rows.end - out.rows.begin});
  const float* const own = constants.data_ptr<float>() + out.rows.begin;
  auto* const sums = result.data_ptr<float>();
  for (int64_t i = 0; i < out.rows.end - out.rows.begin; ++i) {
    sums[i] = out.epilogue.scales == nullptr ? own[i] : own[i] * out.epilogue.scales[i];
    if (out.bias != nullptr) sums[i] += out.bias[i];
  }
  out.bias = sums;
  return result;
}

kernels::Output without_epilogue(const kernels::Output& out) {
  return {out.rows, nullptr, out.y, out.stride};
}

/// Adds the low-rank part to the sums in `out`, or stores it if there are none, and finishes them.
void finish_with(const at::Tensor& part, bool has_sums, const kernels::Output& out) {
  const at::Tensor y = at::from_blob(out.y, part.sizes(), at::kFloat);
  has_sums ? y.add_(part) : y.copy_(part);
  active_kernels().apply_epilogue({out.y, out.stride}, part.numel() / out.stride, out);
}

}  // namespace

std::string kernel_for(const CompressedWeight& weight) {
  constexpr std::array kCellNames = {"w", "f", "bf", "f"};
  constexpr std::array kOrderNames = {"", "_sparse", "_2of4", "_skipping", "_rows"};
  const PanelLayout layout = layout_of(has_values(weight) ? weight : factors_as_weights(weight)[0]);
  const char* inputs = CpuMatmul::quantizes_inputs(layout, weight.activations) ? "int8" : "f32";
  if (CpuMatmul::is_static(layout, weight.activations, weight.input_range)) inputs = "static8";
  return fmt::format("{}/{}_{}{}{}", active_kernels().name, inputs,
                     kCellNames.at(static_cast<size_t>(layout.cell)), layout.cell_bits(),
                     layout.levels == kernels::Levels::kTrellis
                         ? "_trellis"
                         : kOrderNames.at(static_cast<size_t>(layout.order)));
}

bool is_only_pruned(const CompressedWeight& weight) {
  return !has_codes(weight) && !has_factors(weight) && (is_sparse(weight) || weight.bits == 32) &&
         InputTransform::of(weight).is_identity() && !weight.output_bias.defined();
}

bool has_only_thresholds(const CompressedWeight& weight) {
  return weight.input_thresholds.defined() && !weight.scales.defined();
}

int64_t resident_bytes_of(const CompressedWeight& weight) {
  int64_t bytes = has_values(weight) ? layout_of(weight).total_bytes() : 0;
  if (has_factors(weight)) {
    for (const CompressedWeight& factor : factors_as_weights(weight))
      bytes += resident_bytes_of(factor);
  }
  for (const auto* part : {&weight.input_thresholds, &weight.input_scales, &weight.output_bias})
    bytes += part->defined() ? part->numel() * int64_t{sizeof(float)} : 0;
  return bytes;
}

/// What a weight shares with its copies on other devices.
struct PackedWeight::Family {
  Calls calls;
  std::mutex mutex;
  std::unordered_map<at::Device, std::weak_ptr<const PackedWeight>> members;
};

PackedWeight::PackedWeight(const CompressedWeight& weight)
    : outline_{.shape = weight.shape,
               .axes = weight.axes,
               .bits = weight.bits,
               .activations = weight.activations,
               .codec = weight.codec},
      encoding_(encoding_of(weight)),
      family_(std::make_shared<Family>()) {
  weight.validate();
  rows_ = weight.rows();
  columns_ = weight.columns();
  transform_ = InputTransform::of(weight);
  host_bytes_ = resident_bytes_of(weight);
  is_only_pruned_ = torchsmash::is_only_pruned(weight);
  has_only_thresholds_ = torchsmash::has_only_thresholds(weight);
  if (has_factors(weight)) factors_.emplace(weight);
  if (has_values(weight)) {
    const PanelLayout layout = layout_of(weight);
    memory_ = allocate_weight(layout.total_bytes());
    matmul_.emplace(kernels::Panels{layout, memory_.get()}, weight.activations, weight.input_range);
    to_panels(weight, matmul_->panels());
    constant_outputs_ = matmul_->missing_outputs();
  }
  if (!weight.output_bias.defined()) return;
  output_bias_ = weight.output_bias.detach().clone();
  constant_outputs_ = total_bias(output_bias_, constant_outputs_, {0, rows()});
}

std::shared_ptr<const PackedWeight> PackedWeight::on(
    const std::shared_ptr<const PackedWeight>& weight, at::Device device) {
  if (weight->device() == device) return weight;
  Family& family = *weight->family_;
  const std::scoped_lock lock(family.mutex);
  family.members[weight->device()] = weight;
  if (auto known = family.members[device].lock()) return known;
  const c10::InferenceMode for_any_mode(false);
  auto copy = std::make_shared<PackedWeight>(*weight);
  copy->device_ = device;
  copy->cuda_ = device.is_cpu() || !weight->matmul_
                    ? nullptr
                    : std::make_shared<CudaWeight>(weight->unpack(), device);
  if (weight->factors_) copy->factors_ = weight->factors_->on(device);
  copy->transform_ = weight->transform_.to(device);
  if (weight->output_bias_.defined()) copy->output_bias_ = weight->output_bias_.to(device);
  family.members[device] = copy;
  return copy;
}

bool PackedWeight::reads_codes() const {
  return matmul_ && matmul_->is_static() && !factors_ && StaticQuantizer::suits(transform_) &&
         shape().size() > 2 && shape()[1] > 1;
}

int64_t PackedWeight::resident_bytes() const {
  if (device_.is_cpu()) return host_bytes_;
  return (cuda_ == nullptr ? 0 : cuda_->bytes()) + (factors_ ? factors_->resident_bytes() : 0);
}

PackedWeight::Calls& PackedWeight::calls() const { return family_->calls; }

CompressedWeight PackedWeight::unpack() const {
  CompressedWeight weight =
      matmul_ ? from_panels(matmul_->panels(), outline_, encoding_) : outline_;
  if (factors_) factors_->store_in(weight);
  transform_.to(at::kCPU).store_in(weight);
  if (output_bias_.defined()) weight.output_bias = output_bias_.cpu().clone();
  return weight;
}

at::Tensor PackedWeight::multiply(const at::Tensor& x, Range rows, const at::Tensor& bias) const {
  if (!device_.is_cpu()) return multiply_on_gpu(x, rows, bias);
  at::DimVector sizes(x.sizes());
  sizes.back() = rows.end - rows.begin;
  const at::Tensor y = empty_output(sizes);
  const at::Tensor biases = as_contiguous_float(bias);
  if (y.numel() > 0)
    multiply_into(as_contiguous_float(x),
                  {rows, floats_or_null(biases), y.data_ptr<float>(), sizes.back()});
  return as_type(y, x.scalar_type());
}

at::Tensor PackedWeight::multiply_on_gpu(const at::Tensor& x, Range rows,
                                         const at::Tensor& bias) const {
  const at::NoGradGuard no_grad;
  const at::Tensor biases = total_bias(bias, output_bias_, rows);
  const at::Tensor transformed =
      transform_.is_identity() || x.numel() == 0 ? x : SharedInput::transformed(transform_, x);
  if (cuda_ == nullptr) return factors_->multiply(transformed, rows, biases);
  const at::Tensor y = cuda_->multiply(transformed, rows, biases);
  return factors_ ? y.add_(factors_->multiply(transformed, rows, {})) : y;
}

void PackedWeight::multiply_into(const at::Tensor& x, kernels::Output out,
                                 QuantizedInput* shared) const {
  const at::Tensor biases = add_constants(constant_outputs_, out);
  transform_.check_width(columns());
  const int64_t count = x.numel() / columns();
  const auto multiply_values = [&](const at::Tensor& inputs, const InputTransform& transform,
                                   const kernels::Output& to) {
    // Fewer inputs would not make up for unpacking the weight.
    constexpr int64_t kMinStaticInputs = 2;
    if (matmul_->is_static() && count >= kMinStaticInputs) {
      if (const at::Tensor codes = static_codes(*matmul_, transform, inputs); codes.defined())
        return multiply_codes(*matmul_, codes.data_ptr<uint8_t>(), count, to);
    }
    matmul_->run(transform, inputs.data_ptr<float>(), count, to);
  };
  if (!factors_) {
    if (TokenCodes::suits(*matmul_, transform_, count)) {
      if (shared != nullptr) return shared->multiply_tokens(*matmul_, transform_, x, out);
      return TokenCodes(transform_, x).multiply(*matmul_, out);
    }
    if (shared == nullptr || !shared->multiply(*matmul_, transform_, x, out))
      multiply_values(x, transform_, out);
    return;
  }
  const at::Tensor transformed = transform_.is_identity() ? x : transform_.apply(x);
  if (matmul_) multiply_values(transformed, {}, without_epilogue(out));
  finish_with(factors_->multiply(transformed, out.rows, {}), matmul_.has_value(), out);
}

std::optional<CpuMatmul::Matvec> PackedWeight::as_matvec(const kernels::Output& out) const {
  if (!matmul_ || factors_ || constant_outputs_.defined() ||
      matmul_->panels().layout.is_by_column() || TokenCodes::suits(*matmul_, transform_, 1))
    return std::nullopt;
  transform_.check_width(columns());
  return CpuMatmul::Matvec{&*matmul_, &transform_, out};
}

std::optional<CpuConvolution> PackedWeight::as_convolution(const ConvolutionGeometry& geometry,
                                                           const kernels::Output& out) const {
  if (!matmul_ || factors_) return std::nullopt;
  CpuConvolution layer = {*matmul_, transform_, at::DimVector(at::IntArrayRef(shape())), geometry,
                          out};
  layer.storage = add_constants(layer.is_depthwise() ? output_bias_ : constant_outputs_, layer.out);
  return layer;
}

void PackedWeight::convolve_into(const at::Tensor& image, const ConvolutionGeometry& geometry,
                                 kernels::Output out) const {
  if (const std::optional<CpuConvolution> layer = as_convolution(geometry, out))
    return convolve_on_cpu(*layer, image);
  const bool is_depthwise =
      matmul_ && runs_depthwise(matmul_->panels().layout, shape(), geometry.groups);
  const at::Tensor biases = add_constants(is_depthwise ? output_bias_ : constant_outputs_, out);
  const at::Tensor transformed = transform_.is_identity() ? image : transform_.apply(image);
  if (matmul_)
    convolve_on_cpu(
        {*matmul_, {}, at::DimVector(at::IntArrayRef(shape())), geometry, without_epilogue(out)},
        transformed);
  finish_with(factors_->convolve(transformed, geometry), matmul_.has_value(), out);
}

at::Tensor PackedWeight::convolve(const at::Tensor& x, const at::Tensor& bias,
                                  const ConvolutionGeometry& geometry, bool channels_last) const {
  const at::Tensor image = to_channels_last(as_type(x, at::kFloat));
  const at::Tensor biases = as_contiguous_float(bias);
  const at::Tensor y = empty_output(
      window_sizes(image.sizes(), at::IntArrayRef(shape()).slice(2), geometry, rows()));
  convolve_into(image, geometry,
                {{0, rows()}, floats_or_null(biases), y.data_ptr<float>(), rows()});
  return as_type(channels_last ? y.movedim(-1, 1) : to_channels_first(y), x.scalar_type());
}

void PackedWeight::check_rows(std::span<const int64_t> indices) const {
  for (const int64_t index : indices) {
    TORCH_CHECK_INDEX(index >= 0 && index < rows(), "index ", index,
                      " is out of range for an embedding of ", rows(), " rows");
  }
}

void PackedWeight::read_rows(std::span<const int64_t> indices, float* values) const {
  check_rows(indices);
  if (matmul_) active_kernels().decode_rows(matmul_->panels(), indices, values);
  if (!factors_) return;
  const at::Tensor added =
      factors_->gather(at::tensor(at::IntArrayRef(indices.data(), indices.size())));
  const at::Tensor all = at::from_blob(values, added.sizes(), at::kFloat);
  matmul_ ? all.add_(added) : all.copy_(added);
}

at::ScalarType PackedWeight::type_to_fold_in(at::ScalarType type) const {
  return transform_.is_identity() && !factors_ ? type : at::kFloat;
}

at::Tensor PackedWeight::gather_values(const at::Tensor& indices, at::ScalarType type) const {
  if (cuda_ != nullptr) return cuda_->gather(indices, type_to_fold_in(type));
  at::DimVector sizes(indices.sizes());
  sizes.push_back(columns());
  at::Tensor values = at::detail::empty_cpu(sizes, at::kFloat);
  const std::span wanted(indices.data_ptr<int64_t>(), indices.numel());
  check_rows(wanted);
  auto* const out = values.data_ptr<float>();
  parallel_for(0, indices.numel(), divide_up(kGrain, columns()), [&](int64_t i, int64_t end) {
    active_kernels().decode_rows(matmul_->panels(), wanted.subspan(i, end - i),
                                 out + i * columns());
  });
  return values;
}

at::Tensor PackedWeight::gather(const at::Tensor& indices, at::ScalarType type) const {
  const at::Tensor longs = indices.to(device(), at::kLong).contiguous();
  const at::Tensor values = matmul_ ? gather_values(longs, type) : factors_->gather(longs);
  if (matmul_ && factors_) values.add_(factors_->gather(longs));
  return as_type(transform_.fold(values), type);
}

at::Tensor PackedWeight::decode(Range rows, at::ScalarType type) const {
  if (cuda_ == nullptr || factors_) return gather(at::arange(rows.begin, rows.end), type);
  return as_type(transform_.fold(cuda_->decode(rows, type_to_fold_in(type))), type);
}

at::Tensor PackedWeight::dequantize(at::ScalarType type) const {
  return from_matrix(decode({0, rows()}, type), shape(), axes());
}

}  // namespace torchsmash
