// Ops that use a weight as a layer. Each tells the observer, then runs a kernel if one fits.
// Arguments that LibTorch would refuse take the dense path, so that its errors stay the same.
#include <ATen/ATen.h>
#include <torch/library.h>

#include <ATen/autocast_mode.h>
#include "torchsmash/base/fail.h"
#include "torchsmash/weights/dispatch/dispatch.h"
#include "torchsmash/weights/dispatch/fused_ops.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cpu_convolution.h"

namespace torchsmash {
namespace {

using at::Tensor;
using c10::Stack;
using Kind = WeightUse::Kind;

/// The packed weight that serves a use which has been reported, if there is one.
std::shared_ptr<const PackedWeight> packed_for(const Tensor& weight, const WeightUse& use) {
  return use.stand_in != nullptr ? use.stand_in : source_of(weight)->packed;
}

/// Reports `use`, and returns the packed weight if its layout suits it.
std::shared_ptr<const PackedWeight> claim(const Tensor& weight, const WeightUse& use) {
  notify(weight, use);
  std::shared_ptr<const PackedWeight> packed = packed_for(weight, use);
  if (packed == nullptr) return nullptr;
  if (is_tracing() && !packed->is_linear() && use.kind != Kind::kLookup) {
    fail(
        "a trace would lose this layer's input range, thresholds or corrected bias; trace the "
        "model first, and then smash it");
  }
  if (!use.fusable || use.input.device() != packed->device() || is_tracing()) return nullptr;
  // cuDNN on the dense values does less work than im2col would.
  if (use.kind == Kind::kConvolution && !use.input.is_cpu()) return nullptr;
  const bool suits = weight.dim() == 2 ? packed->axes()[0] == use.output_axis
                                       : packed->axes() == matrix_axes(weight.dim(), 0);
  if (!suits) return nullptr;
  const bool dequantizes =
      use.kind == Kind::kMatmul && packed->cuda() != nullptr &&
      !packed->cuda()->fuses(use.input.scalar_type(), use.input.numel() / packed->columns());
  ++(dequantizes ? packed->calls().dense : packed->calls().fused);
  return packed;
}

bool is_row_bias(const Tensor& bias, int64_t rows, const Tensor& x) {
  return !bias.defined() ||
         (bias.dim() == 1 && bias.size(0) == rows && bias.options().type_equal(x.options()));
}

/// A layer comes here before autocast could cast its operands. So the work is done in the weight's
/// type, and the result gets the type that autocast promises, which this returns.
std::optional<at::ScalarType> promised_type(const Tensor& w) {
  const at::DeviceType device = w.device().type();
  if ((!w.is_cpu() && !w.is_cuda()) || !at::autocast::is_autocast_enabled(device) ||
      w.scalar_type() == at::kDouble)
    return std::nullopt;
  return at::autocast::get_autocast_dtype(device);
}

Tensor in_type_of(const Tensor& w, const Tensor& operand) {
  return operand.defined() && operand.is_floating_point() ? operand.to(w.scalar_type()) : operand;
}

/// `x` times the matrix `w`, whose outputs run along `w_output_axis`, plus `bias`.
/// Undefined if no kernel takes it.
Tensor try_linear(std::string_view op, const Tensor& x, const Tensor& w, int64_t w_output_axis,
                  const Tensor& bias) {
  const std::optional<MatrixView> view = as_matrix_view(w);
  if (!view || x.dim() == 0) return {};
  if (const auto promised = promised_type(w)) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor y = try_linear(op, in_type_of(w, x), w, w_output_axis, in_type_of(w, bias));
    return y.defined() ? y.to(*promised) : y;
  }
  const int64_t output_axis = view->transposed ? 1 - w_output_axis : w_output_axis;
  const Range rows = view->ranges.at(output_axis);
  const int64_t columns = view->weight.size(1 - output_axis);
  const bool fusable = w.size(1 - w_output_axis) == columns && x.size(-1) == columns &&
                       x.scalar_type() == w.scalar_type() && x.layout() == at::kStrided &&
                       is_row_bias(bias, rows.end - rows.begin, x);
  const WeightUse use{Kind::kMatmul, op, x, output_axis, fusable, nullptr, rows.end - rows.begin};
  const auto packed = claim(view->weight, use);
  if (use.product) return bias.defined() ? use.product(rows) + bias : use.product(rows);
  return packed == nullptr ? Tensor() : fused_linear(packed, rows, x, bias);
}

/// Tries the matmul `a b` with the weight on either side. If no kernel takes it, it leaves both
/// operands dense.
Tensor try_matmul(std::string_view op, Tensor& a, Tensor& b, const Tensor& bias) {
  const bool weight_first = !as_matrix_view(b) && as_matrix_view(a);
  Tensor& w = weight_first ? a : b;
  Tensor& x = weight_first ? b : a;
  x = read_dense(x, op);
  Tensor y;
  if (!weight_first) {
    y = try_linear(op, x, w, 1, bias);
  } else if (x.dim() < 2) {
    y = try_linear(op, x, w, 0, {});
  } else {
    y = try_linear(op, x.mT(), w, 0, {});
    if (y.defined()) y = y.mT().contiguous();
  }
  if (!y.defined()) w = as_matrix_view(w) ? read_dense(w) : read_dense(w, op);
  return y;
}

// torch::nn::Linear never calls aten::linear: it calls addmm or matmul on weight.t().
Tensor matmul(const Tensor& left, const Tensor& right) {
  Tensor a = left;
  Tensor b = right;
  if (Tensor y = try_matmul("aten::matmul", a, b, {}); y.defined()) return y;
  const BelowVirtualWeights below;
  return at::matmul(a, b);
}

Tensor mm(const Tensor& a, const Tensor& b) {
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2, "mm takes two matrices");
  return torchsmash::matmul(a, b);
}

Tensor mv(const Tensor& a, const Tensor& b) {
  TORCH_CHECK(a.dim() == 2 && b.dim() == 1, "mv takes a matrix and a vector");
  const c10::impl::ExcludeDispatchKeyGuard as_in_libtorch(c10::DispatchKey::AutocastCPU);
  return torchsmash::matmul(a, b);
}

Tensor addmm(const Tensor& self, const Tensor& left, const Tensor& right, const at::Scalar& beta,
             const at::Scalar& alpha) {
  constexpr std::string_view kOp = "aten::addmm";
  TORCH_CHECK(left.dim() == 2 && right.dim() == 2, "addmm takes two matrices");
  const Tensor bias = read_dense(self, kOp);
  Tensor a = left;
  Tensor b = right;
  const bool fuses_bias =
      beta.equal(1) && alpha.equal(1) && as_matrix_view(b) && is_row_bias(bias, b.size(1), a);
  Tensor y = try_matmul(kOp, a, b, fuses_bias ? bias : Tensor());
  if (y.defined()) {
    if (fuses_bias) return y;
    if (beta.equal(0)) return y * alpha;
    return at::add(y * alpha, (promised_type(y) ? in_type_of(y, bias) : bias).expand_as(y), beta);
  }
  const BelowVirtualWeights below;
  return at::addmm(bias, a, b, beta, alpha);
}

Tensor linear(const Tensor& input, const Tensor& w, const std::optional<Tensor>& optional_bias) {
  constexpr std::string_view kOp = "aten::linear";
  const Tensor x = read_dense(input, kOp);
  const Tensor bias = read_dense(optional_bias.value_or(Tensor()), kOp);
  if (Tensor y = try_linear(kOp, x, w, 0, bias); y.defined()) return y;
  const Tensor values = as_matrix_view(w) ? read_dense(w) : read_dense(w, kOp);
  const BelowVirtualWeights below;
  return at::linear(x, values, bias);
}

/// Whether the kernel fits into the padded input.
bool has_outputs(const Tensor& x, const Tensor& w, const ConvolutionGeometry& geometry) {
  for (int64_t axis = 0; axis + 2 < w.dim(); ++axis) {
    if ((w.size(2 + axis) - 1) * geometry.dilation[axis] >=
        x.size(2 + axis) + 2 * geometry.padding[axis])
      return false;
  }
  return true;
}

/// `convolution` and `_convolution`, which start with the same nine arguments.
void convolution(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const Tensor w = arguments[1].toTensor();
  if (source_of(w) == nullptr || w.dim() < 3) return call_dense(op, stack);
  const std::string& name = op.schema().name();
  Tensor x = read_dense(arguments[0].toTensor(), name);
  Tensor bias = arguments[2].isNone() ? Tensor() : read_dense(arguments[2].toTensor(), name);
  const bool transposed = arguments[6].toBool();
  const int64_t groups = arguments[8].toSymInt().expect_int();
  bool is_valid = x.dim() == w.dim() && x.numel() > 0 && x.scalar_type() == w.scalar_type() &&
                  x.size(1) == (transposed ? w.size(0) : groups * w.size(1));
  const auto per_axis = [&](size_t argument, int64_t least) {
    std::vector<int64_t> values;
    for (const c10::IValue& item : arguments[argument].toListRef())
      values.push_back(item.toSymInt().expect_int());
    if (values.size() == 1) values.resize(w.dim() - 2, values[0]);
    is_valid = is_valid && std::ssize(values) == w.dim() - 2 && std::ranges::min(values) >= least;
    return values;
  };
  const ConvolutionGeometry geometry = {per_axis(3, 1), per_axis(4, 0), per_axis(5, 1), groups,
                                        transposed};
  const bool fusable = is_valid && !transposed && has_outputs(x, w, geometry) &&
                       w.size(0) % groups == 0 && suits_cpu_kernels(w.sizes(), groups) &&
                       (groups == 1 || !needs_gradient(x, bias)) && is_row_bias(bias, w.size(0), x);
  const WeightUse use{Kind::kConvolution, name,    x,
                      transposed ? 1 : 0, fusable, is_valid ? &geometry : nullptr};
  if (const auto packed = claim(w, use)) {
    const at::MemoryFormat format = x.suggest_memory_format() == at::MemoryFormat::Contiguous
                                        ? w.suggest_memory_format()
                                        : x.suggest_memory_format();
    return return_value(op, stack, fused_convolution(packed, x, bias, geometry, format));
  }
  if (const auto packed = packed_for(w, use);
      packed != nullptr && is_valid && packed->axes()[0] == use.output_axis) {
    prepare_dense_convolution(*packed, x, bias);
  }
  arguments[0] = x;
  arguments[1] =
      use.stand_in == nullptr ? read_dense(w) : use.stand_in->dequantize(w.scalar_type());
  arguments[2] = bias;
  call_dense(op, stack);
  if (use.finish) stack->back() = use.finish(stack->back().toTensor());
}

template <void (*kConvolve)(const c10::OperatorHandle&, Stack*)>
void with_autocast(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const Tensor w = arguments[1].toTensor();
  const auto promised = promised_type(w);
  if (!promised) return kConvolve(op, stack);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  for (c10::IValue* operand : {&arguments[0], &arguments[2]}) {
    if (operand->isTensor()) *operand = in_type_of(w, operand->toTensor());
  }
  kConvolve(op, stack);
  stack->back() = stack->back().toTensor().to(*promised);
}

/// Returns the packed embedding in the first argument, or else null after making that argument
/// dense.
std::shared_ptr<const PackedWeight> claim_embedding(const c10::OperatorHandle& op, Stack* stack,
                                                    const Tensor& indices) {
  c10::IValue& argument = arguments_of(op, stack)[0];
  const Tensor table = argument.toTensor();
  if (source_of(table) == nullptr || table.dim() != 2) return nullptr;
  const bool fusable = indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt;
  auto packed = claim(table, {Kind::kLookup, op.schema().name(), indices, 0, fusable});
  if (packed == nullptr) argument = read_dense(table);
  // A sparse gradient cannot pass back through a mask.
  const std::optional<int> sparse = op.schema().argumentIndexWithName("sparse");
  if (sparse && source_of(table)->mask.defined()) arguments_of(op, stack)[*sparse] = false;
  return packed;
}

Tensor gather_like(const PackedWeight& table, const Tensor& indices, const c10::IValue& weight) {
  return table.gather(indices.resolve_neg(), weight.toTensor().scalar_type());
}

/// Runs an op that gives the rows `indices` of its first argument.
void take_rows(const c10::OperatorHandle& op, Stack* stack, const Tensor& indices) {
  const auto table = claim_embedding(op, stack, indices);
  if (table == nullptr) return call_dense(op, stack);
  return_value(op, stack, gather_like(*table, indices, arguments_of(op, stack)[0]));
}

void embedding(const c10::OperatorHandle& op, Stack* stack) {
  take_rows(op, stack, arguments_of(op, stack)[1].toTensor());
}

void index_select(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = arguments_of(op, stack);  // self, dim, index
  const Tensor indices = arguments[2].toTensor();
  if (arguments[1].toInt() != 0 || indices.dim() != 1) return call_dense(op, stack);
  take_rows(op, stack, indices);
}

/// What `fused_bags` does not take, LibTorch reduces over an embedding of only the rows in use.
void embedding_bag(const c10::OperatorHandle& op, Stack* stack) {
  constexpr size_t kPaddingArgument = 8;
  const auto arguments = arguments_of(op, stack);
  const Tensor indices = arguments[1].toTensor();
  const auto table = claim_embedding(op, stack, indices);
  if (table == nullptr) return call_dense(op, stack);
  const bool has_padding =
      arguments.size() > kPaddingArgument && !arguments[kPaddingArgument].isNone();
  const int64_t padding =
      has_padding ? c10::maybe_wrap_dim(arguments[kPaddingArgument].toInt(), table->rows()) : -1;
  constexpr int64_t kSum = 0;
  constexpr int64_t kMean = 1;
  if (const int64_t mode = arguments[4].toInt(); mode == kSum || mode == kMean) {
    const Bags bags = {.indices = indices,
                       .offsets = arguments[2].toTensor(),
                       .weights = arguments[6].isNone()
                                      ? Tensor()
                                      : read_dense(arguments[6].toTensor(), op.schema().name()),
                       .includes_last_offset = arguments[7].toBool(),
                       .takes_mean = mode == kMean,
                       .padding = padding};
    if (const auto results = fused_bags(*table, bags, arguments[0].toTensor().scalar_type());
        !results.empty()) {
      stack->resize(stack->size() - arguments.size());
      stack->insert(stack->end(), results.begin(), results.end());
      return;
    }
  }
  if (indices.is_cpu()) {
    const auto [used, positions] = at::_unique(indices, /*sorted=*/true, /*return_inverse=*/true);
    if (has_padding) {
      const Tensor found = used.eq(padding).nonzero();
      arguments[kPaddingArgument] =
          found.numel() == 0 ? c10::IValue() : c10::IValue(found.item<int64_t>());
    }
    arguments[0] = gather_like(*table, used, arguments[0]);
    arguments[1] = positions.to(indices.scalar_type());
  } else {
    // Looking for repeats would wait for the GPU. Each index gets a row, and padding one more.
    const int64_t count = indices.numel();
    if (has_padding) arguments[kPaddingArgument] = count;
    arguments[0] =
        gather_like(*table, at::constant_pad_nd(indices.flatten(), {0, 1}), arguments[0]);
    arguments[1] = at::arange(count, indices.options())
                       .view(indices.sizes())
                       .masked_fill_(indices.eq(padding), count);
  }
  call_dense(op, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, DeferredInit, library) {
  library.impl("matmul", &torchsmash::matmul);
  library.impl("mm", &torchsmash::mm);
  library.impl("mv", &torchsmash::mv);
  library.impl("addmm", &torchsmash::addmm);
  library.impl("linear", &torchsmash::linear);
  register_boxed<&with_autocast<&convolution>>(library, {"convolution", "_convolution"});
  register_boxed<&with_autocast<&decompose>>(
      library, {"conv1d", "conv2d", "conv3d", "conv1d.padding", "conv2d.padding", "conv3d.padding",
                "_convolution_mode", "conv_transpose1d", "conv_transpose2d.input",
                "conv_transpose3d.input"});
  register_boxed<&embedding>(library, {"embedding"});
  register_boxed<&index_select>(library, {"index_select"});
  register_boxed<&embedding_bag>(library, {"embedding_bag", "embedding_bag.padding_idx"});
}

}  // namespace torchsmash
