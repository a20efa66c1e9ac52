#include "torchsmash/evaluation/mac_counter.h"

#include <ATen/ExpandUtils.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <map>
#include <mutex>
#include <string_view>

namespace torchsmash {
namespace {

using Arguments = c10::ArrayRef<const c10::IValue>;
using Formula = int64_t (*)(Arguments);

const at::Tensor& at_place(Arguments arguments, size_t place) {
  return arguments[place].toTensor();
}

/// Of the arguments at `kFirst` and after it, with broadcasting.
template <size_t kFirst>
int64_t product(Arguments arguments) {
  const at::Tensor& a = at_place(arguments, kFirst);
  const at::Tensor& b = at_place(arguments, kFirst + 1);
  const auto batch = [](const at::Tensor& x) {
    return x.sizes().slice(0, std::max<int64_t>(0, x.dim() - 2));
  };
  return c10::multiply_integers(at::infer_size(batch(a), batch(b))) *
         (a.dim() > 1 ? a.size(-2) : 1) * a.size(-1) * (b.dim() > 1 ? b.size(-1) : 1);
}

int64_t linear(Arguments arguments) {
  const at::Tensor& weight = at_place(arguments, 1);
  return at_place(arguments, 0).numel() * (weight.dim() > 1 ? weight.size(0) : 1);
}

int64_t convolution(Arguments arguments) {
  const at::Tensor& x = at_place(arguments, 0);
  const at::Tensor& weight = at_place(arguments, 1);
  const auto setting = [&](size_t place, int64_t axis) {
    const c10::ArrayRef<c10::IValue> list = arguments[place].toListRef();
    return list[list.size() == 1 ? 0 : axis - 2].toSymInt().expect_int();
  };
  int64_t places = x.size(0);
  for (int64_t axis = 2; axis < x.dim(); ++axis) {
    const int64_t reach = setting(5, axis) * (weight.size(axis) - 1) + 1;
    const bool is_transposed = arguments[6].toBool();
    places *= is_transposed ? x.size(axis)
                            : (x.size(axis) + 2 * setting(4, axis) - reach) / setting(3, axis) + 1;
  }
  return places * weight.numel();
}

int64_t attention(Arguments arguments) {
  const at::Tensor& queries = at_place(arguments, 0);
  const at::Tensor& values = at_place(arguments, 2);
  return queries.numel() / queries.size(-1) * values.size(-2) *
         (queries.size(-1) + values.size(-1));
}

/// PyTorch's fused attention: four projections, and two products between queries and keys.
int64_t fused_attention(Arguments arguments) {
  const at::Tensor& queries = at_place(arguments, 0);
  const at::Tensor& keys = at_place(arguments, 1);
  const int64_t width = arguments[3].toInt();
  const int64_t length = keys.numel() / width / keys.size(0);
  return 2 * width * (queries.numel() + keys.numel()) + 2 * queries.numel() * length;
}

/// Each step meets each matrix once. They are in the last list of tensors among the arguments.
int64_t recurrent(Arguments arguments) {
  int64_t elements = 0;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensorList()) continue;
    elements = 0;
    for (const at::Tensor& weight : argument.toTensorVector())
      elements += weight.dim() == 2 ? weight.numel() : 0;
  }
  const at::Tensor& x = at_place(arguments, 0);
  return x.numel() / x.size(-1) * elements;
}

Formula formula_for(std::string_view op) {
  static const std::map<std::string_view, Formula> formulas = {
      {"aten::linear", linear},
      {"aten::matmul", product<0>},
      {"aten::mm", product<0>},
      {"aten::bmm", product<0>},
      {"aten::mv", product<0>},
      {"aten::dot", product<0>},
      {"aten::addmm", product<1>},
      {"aten::addmv", product<1>},
      {"aten::baddbmm", product<1>},
      {"aten::addbmm", product<1>},
      {"aten::_addmm_activation", product<1>},
      {"aten::convolution", convolution},
      {"aten::_convolution", convolution},
      {"aten::scaled_dot_product_attention", attention},
      {"aten::_native_multi_head_attention", fused_attention},
      {"aten::lstm", recurrent},
      {"aten::gru", recurrent},
      {"aten::rnn_tanh", recurrent},
      {"aten::rnn_relu", recurrent}};
  const auto found = formulas.find(op);
  return found == formulas.end() ? nullptr : found->second;
}

// LibTorch's callbacks carry no state, and follow a forked call to its thread.
std::atomic<int64_t> total = 0;
thread_local bool is_in_counted_op = false;

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
  const Formula formula = is_in_counted_op ? nullptr : formula_for(call.name());
  if (formula == nullptr) return nullptr;
  // TorchScript's interpreter passes its whole stack, which ends in the arguments.
  const Arguments stack = call.inputs();
  const std::optional<c10::FunctionSchema> schema = call.operator_schema();
  if (!schema || stack.size() < schema->arguments().size()) return nullptr;
  total += formula(stack.slice(stack.size() - schema->arguments().size()));
  is_in_counted_op = true;
  struct Counted : at::ObserverContext {};
  return std::make_unique<Counted>();
}

void on_end(const at::RecordFunction& /*call*/, at::ObserverContext* counted) {
  if (counted != nullptr) is_in_counted_op = false;
}

}  // namespace

int64_t count_macs(const std::function<void()>& work) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  total = 0;
  const at::RecordFunctionGuard recording;
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                     .needsInputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
  const auto remove = c10::make_scope_exit([handle] { at::removeCallback(handle); });
  work();
  return total;
}

}  // namespace torchsmash
