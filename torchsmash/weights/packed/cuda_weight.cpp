#include "torchsmash/weights/packed/cuda_weight.h"

#include <ATen/ATen.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/device/cuda_launch.h"
#include "torchsmash/weights/format/codec.h"
#include "torchsmash/weights/format/stored_rows.h"
#include "torchsmash/weights/format/trellis.h"

namespace torchsmash {
namespace {

namespace gpu = kernels::cuda;

int as_int(int64_t count) {
  if (count > INT32_MAX / 2)
    fail("the CUDA kernels take at most 2^30 rows or columns, not {}", count);
  return static_cast<int>(count);
}

}  // namespace

CudaWeight::CudaWeight(const CompressedWeight& weight, at::Device device)
    : device_(device),
      may_quantize_inputs_(has_codes(weight) && weight.activations == Activations::kInt8),
      columns_(weight.columns()) {
  check_device(device);
  const auto upload = [&](const at::Tensor& part) {
    return part.defined() ? floats_of(memory_.emplace_back(part.contiguous().to(device)))
                          : gpu::Floats();
  };
  const auto bytes_of = [&](const at::Tensor& part) {
    return static_cast<const uint8_t*>(upload(part).data);
  };
  const at::Tensor starts =
      weight.bitmask.defined() ? at::tensor(StoredRows(weight).starts()) : at::Tensor();
  const bool is_trellis = weight.codec == kTrellisCodec;
  stored_ = {.rows = as_int(weight.rows()),
             .columns = as_int(columns_),
             .bits = weight.bits,
             .group_size = as_int(weight.group_size),
             .values = upload(weight.values),
             .scales = upload(weight.scales),
             .offsets = upload(weight.offsets),
             .zero_points = bytes_of(weight.zero_points),
             .codebook = static_cast<const float*>(
                 upload(is_trellis ? weight.codebook : level_table(weight)).data),
             .bitmask = bytes_of(weight.bitmask),
             .row_starts = static_cast<const int64_t*>(upload(starts).data),
             .positions = bytes_of(weight.positions),
             .kept = weight.pattern.kept,
             .run = weight.pattern.run,
             .is_trellis = is_trellis};
  const std::optional<gpu::TileLayout> layout = gpu::tile_layout_for(stored_);
  if (!layout) return;
  const at::Tensor tiles = at::empty({layout->bytes()}, at::device(device).dtype(at::kByte));
  tiled_ = {*layout, static_cast<std::byte*>(tiles.data_ptr())};
  launch_on(device, [&](const gpu::Kernels& kernels, const gpu::Target& target) {
    kernels.tile(target, stored_, *tiled_);
    most_fused_inputs_ = gpu::most_fused_inputs(target);
  });
  tiles.slice(0, 0, 1).cpu();  // It waits, so that any stream may use the tiles.
  memory_ = {tiles};
  stored_ = {};
}

int64_t CudaWeight::bytes() const {
  int64_t total = 0;
  for (const at::Tensor& part : memory_) total += static_cast<int64_t>(part.nbytes());
  return total;
}

bool CudaWeight::fuses(at::ScalarType type, int64_t inputs) const {
  const bool is_operand =
      c10::elementSize(type) == 2 || (type == at::kFloat && may_quantize_inputs_);
  return tiled_ && is_operand && inputs <= most_fused_inputs_;
}

std::string CudaWeight::kernel(at::ScalarType type) const {
  constexpr std::array kNames = {"cuda/mma_w4", "cuda/mma_w5", "cuda/mma_w8", "cuda/mma_w4_sparse",
                                 "cuda/mma_w16_sparse"};
  return tiled_ && fuses(type, 1) ? kNames.at(static_cast<size_t>(tiled_->layout.format))
                                  : "cuda/dequantize";
}

at::Tensor CudaWeight::multiply(const at::Tensor& x, kernels::Range rows,
                                const at::Tensor& bias) const {
  constexpr int64_t kMaxDenseElements = int64_t{1} << 26U;
  const at::Tensor matrix = x.reshape({-1, columns_});
  at::DimVector sizes(x.sizes());
  sizes.back() = rows.end - rows.begin;
  if (x.numel() == 0 || rows.begin == rows.end) return x.new_empty(sizes);
  // Autograd would refuse a change in place to a result that it knows to be a view.
  if (fuses(x.scalar_type(), matrix.size(0)))
    return at::_unsafe_view(multiply_fused(matrix, rows, bias), sizes);
  std::vector<at::Tensor> parts;
  const int64_t step = std::max<int64_t>(1, kMaxDenseElements / columns_);
  for (int64_t first = rows.begin; first < rows.end; first += step) {
    const int64_t end = std::min(first + step, rows.end);
    const at::Tensor own_bias =
        bias.defined() ? bias.slice(0, first - rows.begin, end - rows.begin).to(x.scalar_type())
                       : bias;
    parts.push_back(at::linear(matrix, decode({first, end}, x.scalar_type()), own_bias));
  }
  return at::_unsafe_view(parts.size() == 1 ? parts[0] : at::cat(parts, 1), sizes);
}

at::Tensor CudaWeight::multiply_fused(const at::Tensor& x, kernels::Range rows,
                                      const at::Tensor& bias) const {
  // Unlike f16, bf16 holds any float32 input, and to 8 bits, as the CPU's kernels do.
  at::Tensor inputs = (x.element_size() == 2 ? x : x.to(at::kBFloat16)).contiguous();
  const int64_t padding = gpu::padded_width(as_int(columns_)) - columns_;
  if (padding > 0 || reinterpret_cast<uintptr_t>(inputs.const_data_ptr()) % 16 != 0)
    inputs = at::constant_pad_nd(inputs, {0, padding});
  const at::Tensor biases = bias.defined() ? bias.contiguous() : bias;
  at::Tensor y = x.new_empty({x.size(0), rows.end - rows.begin});
  gpu::Product product{*tiled_,           as_int(rows.begin), as_int(rows.end), floats_of(inputs),
                       as_int(x.size(0)), floats_of(biases),  floats_of(y)};
  launch_on(device_, [&](const gpu::Kernels& kernels, const gpu::Target& target) {
    at::Tensor partials;
    product.schedule = gpu::best_schedule(target, product);
    if (product.schedule.splits > 1) {
      partials = x.new_empty({product.schedule.splits, y.numel()}, at::kFloat);
      product.partials = partials.data_ptr<float>();
    }
    kernels.multiply(target, product);
  });
  return y;
}

at::Tensor CudaWeight::look_up(gpu::Lookup lookup, at::ScalarType type) const {
  const at::Tensor out =
      at::empty({lookup.count, columns_}, at::device(device_).dtype(kernel_type(type)));
  lookup.out = floats_of(out);
  launch_on(device_, [&](const gpu::Kernels& kernels, const gpu::Target& target) {
    tiled_ ? kernels.decode_tiled(target, *tiled_, lookup)
           : kernels.decode_stored(target, stored_, lookup);
  });
  return out.to(type);
}

at::Tensor CudaWeight::decode(kernels::Range rows, at::ScalarType type) const {
  return look_up({.first = as_int(rows.begin), .count = as_int(rows.end - rows.begin)}, type);
}

at::Tensor CudaWeight::gather(const at::Tensor& indices, at::ScalarType type) const {
  at::DimVector sizes(indices.sizes());
  sizes.push_back(columns_);
  return look_up({.indices = indices.data_ptr<int64_t>(), .count = as_int(indices.numel())}, type)
      .view(sizes);
}

Pruned2of4 prune_2of4(const at::Tensor& matrix) {
  const at::Tensor weight = matrix.to(kernel_type(matrix.scalar_type())).contiguous();
  const int rows = as_int(weight.size(0));
  const int columns = as_int(weight.size(1));
  Pruned2of4 result = {weight.new_empty(weight.sizes(), at::kBool),
                       weight.new_empty({rows, 2 * gpu::ceil_div(columns, 4)}),
                       weight.new_empty({rows, gpu::ceil_div(columns, 8)}, at::kByte)};
  launch_on(weight.device(), [&](const gpu::Kernels& kernels, const gpu::Target& target) {
    kernels.select_2of4(
        target, {floats_of(weight), rows, columns, static_cast<uint8_t*>(result.kept.data_ptr()),
                 result.values.data_ptr(), result.positions.data_ptr<uint8_t>()});
  });
  return result;
}

}  // namespace torchsmash
