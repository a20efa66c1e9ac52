#include "torchsmash/weights/packed_weight.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>

#include <cstdlib>
#include <mutex>
#include <unordered_map>

#include "torchsmash/fail.h"
#include "torchsmash/weights/matrix.h"
#include "torchsmash/weights/repacking.h"
#include "torchsmash/weights/weight_memory.h"

namespace torchsmash {
namespace {

using kernels::divide_up;
using kernels::kInputsPerPass;
using kernels::kPanelRows;
using kernels::PanelLayout;

PanelLayout checked_layout(const CompressedWeight& weight) {
  weight.validate();
  return layout_of(weight);
}

bool rounds_activations(const PanelLayout& layout, Activations activations) {
  return activations == Activations::kInt8 && supports_int8(layout);
}

/// A code of a fixed range fits a signed byte once this is taken from its level.
int shift_of(const InputRange& range) { return (1 << (range.bits - 1)) - range.zero_point; }

at::Tensor as_contiguous_float(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  return (tensor.scalar_type() == at::kFloat ? tensor : tensor.to(at::kFloat)).contiguous();
}

at::Tensor as_type(const at::Tensor& tensor, at::ScalarType type) {
  return tensor.scalar_type() == type ? tensor : tensor.to(type);
}

/// Room for rounded activations, kept from call to call.
std::byte* scratch(int64_t bytes) {
  thread_local std::vector<std::byte> buffer;
  if (std::ssize(buffer) < bytes) buffer.resize(bytes);
  return buffer.data();
}

}  // namespace

const kernels::KernelSet& active_kernels() {
  static const kernels::KernelSet* const chosen = [] {
    const auto sets = kernels::supported_kernel_sets();
    const char* wanted = std::getenv("TORCHSMASH_ISA");
    if (wanted == nullptr || *wanted == '\0') return sets.data();
    std::vector<std::string_view> names;
    for (const kernels::KernelSet& set : sets) {
      if (set.name == wanted) return &set;
      names.push_back(set.name);
    }
    fail("TORCHSMASH_ISA is '{}', but this CPU runs only: {}", wanted, fmt::join(names, ", "));
  }();
  return *chosen;
}

std::string kernel_for(const CompressedWeight& weight) {
  constexpr std::array kCellNames = {"w4", "w8", "f16", "bf16", "f32"};
  const PanelLayout layout = layout_of(weight);
  return fmt::format("{}/{}_{}{}", active_kernels().name,
                     rounds_activations(layout, weight.activations) ? "int8" : "f32",
                     kCellNames.at(static_cast<size_t>(layout.cell)),
                     layout.masked ? "_sparse" : "");
}

bool is_only_pruned(const CompressedWeight& weight) {
  return layout_of(weight).is_squeezed() && InputTransform::of(weight).is_identity() &&
         !weight.output_bias.defined();
}

bool has_only_thresholds(const CompressedWeight& weight) {
  return weight.input_thresholds.defined() && !weight.scales.defined();
}

int64_t resident_bytes_of(const CompressedWeight& weight) {
  int64_t bytes = layout_of(weight).total_bytes();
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
    : shape_(weight.shape),
      axes_(weight.axes),
      bits_(weight.bits),
      activations_(weight.activations),
      encoding_(encoding_of(weight)),
      panels_{.layout = checked_layout(weight)},
      memory_(allocate_weight(panels_.layout.total_bytes())),
      rounds_activations_(rounds_activations(panels_.layout, activations_)),
      kernels_(active_kernels()),
      transform_(InputTransform::of(weight)),
      output_bias_(weight.output_bias.defined() ? weight.output_bias.detach().clone()
                                                : at::Tensor()),
      resident_bytes_(resident_bytes_of(weight)),
      is_only_pruned_(torchsmash::is_only_pruned(weight)),
      has_only_thresholds_(torchsmash::has_only_thresholds(weight)),
      family_(std::make_shared<Family>()) {
  panels_.data = memory_.get();
  to_panels(weight, panels_);
  constant_outputs_ = constant_outputs();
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
  copy->cuda_ = device.is_cpu() ? nullptr : std::make_shared<CudaWeight>(weight->unpack(), device);
  copy->transform_ = weight->transform_.to(device);
  if (weight->output_bias_.defined()) copy->output_bias_ = weight->output_bias_.to(device);
  family.members[device] = copy;
  return copy;
}

PackedWeight::Calls& PackedWeight::calls() const { return family_->calls; }

// The int8 kernel reads the levels of a fixed range shifted, which takes the same from each output
// whatever the input is.
at::Tensor PackedWeight::constant_outputs() const {
  const InputRange& range = transform_.range;
  if (!rounds_activations_ || range.bits == 0) return output_bias_;
  const std::vector<float> shifts(columns(), range.step * static_cast<float>(shift_of(range)));
  const at::Tensor outputs = at::empty({rows()}, at::kFloat);
  kernels_.matmul_float(panels_, shifts.data(), 1,
                        {.rows = {0, rows()}, .y = outputs.data_ptr<float>()});
  return output_bias_.defined() ? outputs + output_bias_ : outputs;
}

CompressedWeight PackedWeight::unpack() const {
  CompressedWeight weight = from_panels(
      panels_, {.shape = shape_, .axes = axes_, .bits = bits_, .activations = activations_},
      encoding_);
  transform_.to(at::kCPU).store_in(weight);
  if (output_bias_.defined()) weight.output_bias = output_bias_.cpu().clone();
  return weight;
}

at::Tensor PackedWeight::multiply(const at::Tensor& x, Range rows, const at::Tensor& bias) const {
  if (cuda_ != nullptr) return multiply_on_gpu(x, rows, bias);
  return as_type(multiply_on_cpu(as_contiguous_float(x), rows, as_contiguous_float(bias)),
                 x.scalar_type());
}

at::Tensor PackedWeight::multiply_on_gpu(const at::Tensor& x, Range rows,
                                         const at::Tensor& bias) const {
  const at::NoGradGuard no_grad;
  at::Tensor biases = bias;
  if (output_bias_.defined()) {
    biases = output_bias_.slice(0, rows.begin, rows.end);
    if (bias.defined()) biases = biases + bias;
  }
  if (transform_.is_identity() || x.numel() == 0) return cuda_->multiply(x, rows, biases);
  return cuda_->multiply(as_type(transform_.apply(as_contiguous_float(x)), x.scalar_type()), rows,
                         biases);
}

at::Tensor PackedWeight::multiply_on_cpu(const at::Tensor& x, Range rows,
                                         const at::Tensor& bias) const {
  at::DimVector sizes(x.sizes());
  sizes.back() = rows.end - rows.begin;
  at::Tensor y = at::detail::empty_cpu(sizes, at::kFloat);
  if (y.numel() == 0) return y;
  kernels::Output out{.rows = rows,
                      .bias = bias.defined() ? bias.const_data_ptr<float>() : nullptr,
                      .y = y.data_ptr<float>(),
                      .stride = sizes.back()};
  std::vector<float> biases;
  if (constant_outputs_.defined()) {
    const float* const constants = constant_outputs_.const_data_ptr<float>();
    biases.assign(constants + rows.begin, constants + rows.end);
    for (size_t i = 0; out.bias != nullptr && i < biases.size(); ++i) biases[i] += out.bias[i];
    out.bias = biases.data();
  }
  const at::Tensor transformed = transform_.is_identity() ? x : transform_.apply(x);
  const float* const inputs = transformed.const_data_ptr<float>();
  const int64_t count = x.numel() / columns();
  if (count < kInputsPerPass * at::get_num_threads()) {
    multiply_across_panels(inputs, count, out);
    return y;
  }
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    kernels::Output part = out;
    part.y += begin * out.stride;
    multiply_on_this_thread(inputs + begin * columns(), end - begin, part);
  });
  return y;
}

void PackedWeight::multiply_on_this_thread(const float* x, int64_t count,
                                           kernels::Output out) const {
  if (!rounds_activations_) {
    kernels_.matmul_float(panels_, x, count, out);
    return;
  }
  const int64_t row_bytes = rounded_row_bytes(panels_.layout);
  std::byte* const rounded = scratch(kInputsPerPass * row_bytes);
  for (; count > 0; count -= kInputsPerPass) {
    const int64_t inputs = std::min(count, kInputsPerPass);
    for (int64_t i = 0; i < inputs; ++i, x += columns()) {
      std::byte* const row = rounded + i * row_bytes;
      if (const InputRange& range = transform_.range; range.bits > 0) {
        kernels_.encode_activations(panels_.layout, x, range.step, shift_of(range), row);
      } else {
        kernels_.round_activations(panels_.layout, x, row);
      }
    }
    kernels_.matmul_int8(panels_, rounded, inputs, out);
    out.y += inputs * out.stride;
  }
}

// Each thread rounds the few inputs for itself: that costs less than a second barrier, and leaves
// them in its own cache.
void PackedWeight::multiply_across_panels(const float* x, int64_t count,
                                          const kernels::Output& out) const {
  const int64_t grain = divide_up(kGrain, kPanelRows * columns() * count);
  const auto run = [&](int64_t begin, int64_t end) {
    const Range rows = {std::max(begin * kPanelRows, out.rows.begin),
                        std::min(end * kPanelRows, out.rows.end)};
    const int64_t skipped = rows.begin - out.rows.begin;
    multiply_on_this_thread(x, count,
                            {.rows = rows,
                             .bias = out.bias == nullptr ? nullptr : out.bias + skipped,
                             .y = out.y + skipped,
                             .stride = out.stride});
  };
  at::parallel_for(out.rows.begin / kPanelRows, divide_up(out.rows.end, kPanelRows), grain, run);
}

at::ScalarType PackedWeight::type_to_fold_in(at::ScalarType type) const {
  return transform_.is_identity() ? type : at::kFloat;
}

at::Tensor PackedWeight::gather(const at::Tensor& indices, at::ScalarType type) const {
  const at::Tensor longs = indices.to(device(), at::kLong).contiguous();
  if (cuda_ != nullptr)
    return as_type(transform_.fold(cuda_->gather(longs, type_to_fold_in(type))), type);
  at::DimVector sizes(indices.sizes());
  sizes.push_back(columns());
  at::Tensor values = at::detail::empty_cpu(sizes, at::kFloat);
  const int64_t* const wanted = longs.const_data_ptr<int64_t>();
  auto* const out = values.data_ptr<float>();
  at::parallel_for(0, indices.numel(), divide_up(kGrain, columns()), [&](int64_t i, int64_t end) {
    for (; i < end; ++i) {
      TORCH_CHECK_INDEX(wanted[i] >= 0 && wanted[i] < rows(), "index ", wanted[i],
                        " is out of range for a table of ", rows(), " rows");
      dequantize_row(panels_, wanted[i], out + i * columns());
    }
  });
  return as_type(transform_.fold(values), type);
}

at::Tensor PackedWeight::decode(Range rows, at::ScalarType type) const {
  if (cuda_ == nullptr) return gather(at::arange(rows.begin, rows.end), type);
  return as_type(transform_.fold(cuda_->decode(rows, type_to_fold_in(type))), type);
}

at::Tensor PackedWeight::dequantize(at::ScalarType type) const {
  return from_matrix(decode({0, rows()}, type), shape_, axes_);
}

}  // namespace torchsmash
