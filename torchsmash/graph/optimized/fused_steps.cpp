// The ops between layers that have kernels of their own, except pooling and norms.
#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include "torchsmash/graph/optimized/epilogue.h"
#include "torchsmash/weights/dispatch/dispatch.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cpu_attention.h"
#include "torchsmash/weights/packed/cpu_convolution.h"
#include "torchsmash/weights/packed/cpu_windows.h"

namespace torchsmash {
namespace {

bool quantizes_inputs(const at::Tensor& weight) {
  const std::optional<MatrixView> view = weight.defined() ? as_matrix_view(weight) : std::nullopt;
  const std::shared_ptr<const PackedWeight> packed =
      view ? unobserved_packed(view->weight) : nullptr;
  return packed != nullptr && packed->quantizes_inputs();
}

/// Concatenates the codes of the parts, if all have them.
Computed join_codes(const Links& links) {
  const std::vector<at::Tensor> parts =
      c10::fmap(links.others, [](const StaticLink* part) { return part->codes; });
  if (!std::ranges::all_of(parts, &at::Tensor::defined)) return {};
  at::DimVector sizes(parts[0].sizes());
  sizes.back() = 0;
  for (const at::Tensor& part : parts) sizes.back() += part.size(-1);
  at::Tensor codes = empty_codes(sizes);
  return {1, links.output->hold(at::cat_out(codes, parts, -1))};
}

}  // namespace

Computed run_attention(const Graph& body, const Frame& frame, const Links& links) {
  constexpr int64_t kMinQueries = 8;  // Fewer would not make up for packing the keys and values.
  const Operands op(body.nodes[0], frame);
  Attention attention = {op.tensor("query"), op.tensor("key"), op.tensor("value"),
                         op.tensor("attn_mask")};
  auto& [queries, keys, values, mask, scale, is_causal, may_round] = attention;
  for (at::Tensor* part : {&queries, &keys, &values}) {
    if (!is_plain_float(*part) || part->dim() != 4) return {};
    if (part->stride(3) != 1) *part = part->contiguous();
  }
  const bool shares_heads = op["enable_gqa"] == true && queries.size(1) % keys.size(1) == 0;
  if (keys.sizes() != values.sizes() || keys.size(0) != queries.size(0) ||
      keys.size(3) != queries.size(3) || (keys.size(1) != queries.size(1) && !shares_heads) ||
      keys.size(3) % 2 != 0 || queries.size(2) < kMinQueries || op["dropout_p"].toDouble() != 0)
    return {};
  is_causal = op["is_causal"].toBool();
  scale =
      static_cast<float>(op["scale"].toOptional<double>().value_or(1 / std::sqrt(queries.size(3))));
  if (!(scale > 0)) return {};
  if (mask.defined()) {
    const std::array sizes = {queries.size(0), queries.size(1), queries.size(2), keys.size(2)};
    const bool is_flags = mask.scalar_type() == at::kBool && mask.is_cpu();
    if (is_causal || !(is_flags || is_plain_float(mask)) ||
        !at::is_expandable_to(mask.sizes(), sizes))
      return {};
    mask = mask.expand(sizes);
  }
  may_round = quantizes_inputs(links.earlier_weight);
  return {1, attend_on_cpu(attention)};
}

std::optional<Gate> Gate::of(const Operands& product) {
  if (!is_channels_last_image(product[0]) || !is_channels_last_image(product[1]))
    return std::nullopt;
  at::Tensor x = product[0].toTensor();
  at::Tensor factors = product[1].toTensor();
  if (factors.numel() > x.numel()) std::swap(x, factors);
  if (factors.sizes() != at::IntArrayRef({x.size(0), x.size(1), 1, 1})) return std::nullopt;
  return Gate{std::move(x), std::move(factors)};
}

at::Tensor Gate::apply(StaticLink* link) const {
  return StaticLink::produce(link, image.sizes(), [&](const kernels::Output& out) {
    scale_channels_on_cpu(to_channels_last(image), factors, out);
  });
}

Computed run_gate(const Graph& body, const Frame& frame, const Links& links) {
  const std::optional<Gate> gate = Gate::of(Operands(body.nodes[0], frame));
  return gate ? Computed{1, gate->apply(links.output)} : Computed();
}

Computed run_elementwise(const Graph& body, const Frame& frame, const Links& links) {
  if (!links.others.empty()) return join_codes(links);
  const Operands op(body.nodes[0], frame);
  const bool joins = op.node().op == "cat";
  const std::vector<c10::IValue> parts = joins ? op[0].toListRef().vec() : std::vector{op[0]};
  if (parts.empty() || !std::ranges::all_of(parts, is_channels_last_image) ||
      (joins && op["dim"] != 1 && op["dim"] != -3))
    return {};
  at::DimVector sizes(parts[0].toTensor().sizes());
  sizes[1] = 0;
  for (const c10::IValue& part : parts) {
    const at::IntArrayRef own = part.toTensor().sizes();
    if (own[0] != sizes[0] || own[2] != sizes[2] || own[3] != sizes[3]) return {};
    sizes[1] += own[1];
  }
  constexpr int64_t kMinChannels = 8;  // Fewer would leave most lanes idle.
  if (sizes[1] < kMinChannels * std::ssize(parts)) return {};
  EpilogueBuilder epilogue(sizes, 1, {});
  epilogue.take_steps(body, frame, joins ? 1 : 0);
  if (epilogue.nodes() == 0) return {};
  const auto write = [&](const kernels::Output& plain) {
    kernels::Output out = epilogue.output(plain.rows, {});
    out.y = plain.y;
    out.codes = plain.codes;
    join_channels_on_cpu(c10::fmap(parts, [](const c10::IValue& one) { return one.toTensor(); }),
                         out);
  };
  StaticLink* const link = epilogue.nodes() == body.nodes.size() ? links.output : nullptr;
  return {epilogue.nodes(), StaticLink::produce(link, sizes, write)};
}

}  // namespace torchsmash
