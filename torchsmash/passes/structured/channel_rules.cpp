// How each op propagates channels, and the trace that applies those rules to one call.

#include <algorithm>
#include <map>

#include "torchsmash/analysis/op_watcher.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/graph/op_table.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/passes/structured/channel_graph.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {
namespace {

using Part = Member::Part;
using Tag = ChannelGraph::Tag;

/// Returns false, with nothing changed, if the op's channels cannot be followed after all.
using Rule = bool (*)(const OpCall&, ChannelGraph&);

/// Undefined for an argument that is absent, or no tensor.
at::Tensor tensor_at(const OpCall& op, size_t place) {
  return place < op.arguments.size() && op.arguments[place].isTensor()
             ? op.arguments[place].toTensor()
             : at::Tensor();
}

const at::Tensor& result_of(const OpCall& op) { return op.results[0].toTensor(); }

int64_t wrapped(const c10::IValue& axis, const at::Tensor& tensor) {
  return c10::maybe_wrap_dim(axis.toInt(), tensor.dim());
}

void block_argument(const OpCall& op, ChannelGraph& graph, const c10::IValue& argument) {
  graph.block(argument, fmt::format("reach {}, which may mix them", op.name));
}

/// Ties an operand that is broadcast to the result, unless it is the same for all channels.
void tie_broadcast(const OpCall& op, ChannelGraph& graph, const at::Tensor& operand,
                   const Tag& result) {
  if (!operand.defined()) return;
  const int64_t axis = result.axis - (result_of(op).dim() - operand.dim());
  if (axis >= 0 && operand.size(axis) == result_of(op).size(result.axis))
    return graph.tie(operand, axis, result.spans, op.name);
  graph.block(operand, fmt::format("pass {} along another axis", op.name));
}

struct LayerUse {
  at::Tensor input;
  at::Tensor weight;
  int64_t weight_outputs;  ///< The weight's axis. Its inputs are on the other of its first two.
  bool is_image = false;   ///< Channels are the second axis, and otherwise the last.
};

Tag follow_layer(const OpCall& op, ChannelGraph& graph, const LayerUse& use) {
  const at::Tensor& result = result_of(op);
  graph.tie(use.weight, 1 - use.weight_outputs,
            graph.read(use.input, use.is_image ? 1 : use.input.dim() - 1, op.name), op.name,
            Part::kConsumer);
  const int64_t outputs = use.weight.size(use.weight_outputs);
  Tag tag{use.is_image ? 1 : result.dim() - 1, graph.new_group(outputs)};
  graph.tie(use.weight, use.weight_outputs, tag.spans, op.name, Part::kProducer);
  graph.set_tag(result, tag);
  const at::Tensor& places = use.is_image && use.weight_outputs == 1 ? use.input : result;
  graph.add_macs(use.weight, places.numel() / places.size(tag.axis) * use.weight.numel());
  return tag;
}

bool is_weight(const at::Tensor& tensor, const ChannelGraph& graph) {
  return tensor.dim() >= 2 && tensor.numel() > 0 &&
         (graph.is_stored(tensor) || payload_of(tensor) != nullptr);
}

/// The template parameters are the positions of the input and the bias among the arguments, and the
/// weight's output axis. The bias may be absent.
template <size_t kInput, size_t kBias, int64_t kOutputs>
bool matmul_layer(const OpCall& op, ChannelGraph& graph) {
  const at::Tensor weight = tensor_at(op, kInput + 1);
  if (weight.dim() != 2 || !is_weight(weight, graph)) return false;
  const Tag tag = follow_layer(op, graph, {tensor_at(op, kInput), weight, kOutputs});
  tie_broadcast(op, graph, tensor_at(op, kBias), tag);
  return true;
}

bool convolution(const OpCall& op, ChannelGraph& graph) {
  const at::Tensor weight = tensor_at(op, 1);
  if (!is_weight(weight, graph)) return false;
  const at::Tensor bias = tensor_at(op, 2);
  const int64_t groups = op.arguments[8].toSymInt().expect_int();
  if (groups > 1 && groups == weight.size(0) && weight.size(1) == 1 && !op.arguments[6].toBool()) {
    const Tag tag{1, graph.read(tensor_at(op, 0), 1, op.name)};
    graph.tie(weight, 0, tag.spans, op.name, Part::kProducer);
    if (bias.defined()) graph.tie(bias, 0, tag.spans, op.name);
    graph.set_tag(result_of(op), tag);
    graph.add_macs(weight, result_of(op).numel() / groups * weight.numel());
    return true;
  }
  if (groups != 1) {
    // The model's code holds the number of groups.
    const std::string obstacle = "pass a grouped convolution";
    graph.block(std::vector{tensor_at(op, 0), weight, bias}, obstacle);
    const Tag tag{1, graph.new_group(result_of(op).size(1), obstacle)};
    if (!op.arguments[6].toBool()) graph.tie(weight, 0, tag.spans, op.name, Part::kProducer);
    graph.set_tag(result_of(op), tag);
    return true;
  }
  const Tag tag =
      follow_layer(op, graph, {tensor_at(op, 0), weight, op.arguments[6].toBool() ? 1 : 0, true});
  if (bias.defined()) graph.tie(bias, 0, tag.spans, op.name);
  return true;
}

/// PyTorch's fused transformer layer, in which only the MLP's neurons stay apart.
bool encoder_layer(const OpCall& op, ChannelGraph& graph) {
  constexpr size_t kUp = 14;
  constexpr size_t kBias = 15;
  constexpr size_t kDown = 16;
  const at::Tensor up = tensor_at(op, kUp);
  const at::Tensor down = tensor_at(op, kDown);
  if (!is_weight(up, graph) || !is_weight(down, graph)) return false;
  for (size_t place = 0; place < op.arguments.size(); ++place) {
    if (place < kUp || place > kDown) block_argument(op, graph, op.arguments[place]);
  }
  const ChannelSpans neurons = graph.new_group(up.size(0));
  graph.tie(up, 0, neurons, op.name, Part::kProducer);
  graph.tie(tensor_at(op, kBias), 0, neurons, op.name);
  graph.tie(down, 1, neurons, op.name, Part::kConsumer);
  for (const at::Tensor& weight : {up, down})
    graph.add_macs(weight, tensor_at(op, 0).numel() * up.size(0));
  return true;
}

/// Handles an op whose other tensors hold a value for each channel of an image, or one for all.
bool per_channel(const OpCall& op, ChannelGraph& graph) {
  const at::Tensor x = tensor_at(op, 0);
  if (x.dim() < 2) return false;
  const Tag tag{1, graph.read(x, 1, op.name)};
  for (size_t place = 1; place < op.arguments.size(); ++place) {
    const at::Tensor vector = tensor_at(op, place);
    if (vector.defined() && vector.numel() > 1) graph.tie(vector, 0, tag.spans, op.name);
  }
  graph.set_tag(result_of(op), tag);
  return true;
}

bool elementwise(const OpCall& op, ChannelGraph& graph) {
  const at::Tensor& result = result_of(op);
  std::optional<Tag> tag;
  for (size_t place = 0; place < op.arguments.size() && !tag; ++place) {
    const at::Tensor operand = tensor_at(op, place);
    const Tag* own = graph.tag_of(operand);
    if (own == nullptr || operand.size(own->axis) == 1) continue;
    tag = {own->axis + result.dim() - operand.dim(), own->spans};
  }
  if (!tag) return false;
  for (size_t place = 0; place < op.arguments.size(); ++place)
    tie_broadcast(op, graph, tensor_at(op, place), *tag);
  graph.set_tag(result, *tag);
  return true;
}

/// Returns the axis to which a unary op moves the channels on `axis`, or a negative number if it
/// mixes them.
using Move = int64_t (*)(const OpCall&, const at::Tensor& x, int64_t axis);

template <Move kMove>
bool moved(const OpCall& op, ChannelGraph& graph) {
  const at::Tensor x = tensor_at(op, 0);
  const Tag* known = graph.tag_of(x);
  if (known == nullptr) return false;
  Tag tag = {kMove(op, x, known->axis), known->spans};
  if (tag.axis < 0 || tag.axis >= result_of(op).dim()) return false;
  const int64_t size = result_of(op).size(tag.axis);
  if (size == 0 || size % x.size(known->axis) != 0) return false;
  for (ChannelSpan& span : tag.spans) span.repeat *= size / x.size(known->axis);
  for (const c10::IValue& result : op.results) graph.set_tag(result.toTensor(), tag);
  return true;
}

int64_t stays(const OpCall& /*op*/, const at::Tensor& /*x*/, int64_t axis) { return axis; }

/// Pooling and resampling, whose names end in the number of axes that they work on.
int64_t spatial(const OpCall& op, const at::Tensor& x, int64_t axis) {
  return axis < x.dim() - (op.name[op.name.find_first_of("123")] - '0') ? axis : -1;
}

int64_t padded(const OpCall& op, const at::Tensor& x, int64_t axis) {
  return axis < x.dim() - std::ssize(op.arguments[1].toListRef()) / 2 ? axis : -1;
}

int64_t along_another(const OpCall& op, const at::Tensor& x, int64_t axis) {
  if (!op.arguments[1].isInt() || wrapped(op.arguments[1], x) == axis) return -1;
  return result_of(op).dim() < x.dim() && wrapped(op.arguments[1], x) < axis ? axis - 1 : axis;
}

int64_t sliced(const OpCall& op, const at::Tensor& x, int64_t axis) {
  const bool takes_all = op.arguments[3].isNone() || op.arguments[3].toInt() >= INT32_MAX;
  return takes_all && result_of(op).sizes() == x.sizes() ? axis : along_another(op, x, axis);
}

int64_t reduced(const OpCall& op, const at::Tensor& x, int64_t axis) {
  if (op.arguments.size() < 2 || !op.arguments[1].isList() || op.arguments[1].toListRef().empty())
    return -1;
  int64_t earlier = 0;
  for (const c10::IValue& item : op.arguments[1].toListRef()) {
    if (wrapped(item, x) == axis) return -1;
    earlier += wrapped(item, x) < axis ? 1 : 0;
  }
  return result_of(op).dim() == x.dim() ? axis : axis - earlier;
}

int64_t transposed(const OpCall& op, const at::Tensor& x, int64_t axis) {
  const int64_t a = op.arguments.size() > 1 ? wrapped(op.arguments[1], x) : 0;
  const int64_t b = op.arguments.size() > 1 ? wrapped(op.arguments[2], x) : x.dim() - 1;
  return axis == a ? b : axis == b ? a : axis;
}

int64_t permuted(const OpCall& op, const at::Tensor& x, int64_t axis) {
  const auto order = op.arguments[1].toListRef();
  return std::ranges::find(order, axis, [&](const c10::IValue& item) { return wrapped(item, x); }) -
         order.begin();
}

/// The channels move to the axis longer than 1 that has the same number of elements before it.
int64_t reshaped(const OpCall& op, const at::Tensor& x, int64_t axis) {
  const int64_t wanted = c10::multiply_integers(x.sizes().slice(0, axis));
  int64_t before = 1;
  for (int64_t own = 0; own < result_of(op).dim(); before *= result_of(op).size(own++)) {
    if (before == wanted && result_of(op).size(own) > 1) return own;
  }
  return -1;
}

bool concatenated(const OpCall& op, ChannelGraph& graph) {
  const std::vector<at::Tensor> parts = op.arguments[0].toTensorVector();
  const auto tagged = std::ranges::find_if(
      parts, [&](const at::Tensor& part) { return graph.tag_of(part) != nullptr; });
  if (tagged == parts.end() ||
      std::ranges::count(parts, tagged->dim(), &at::Tensor::dim) != std::ssize(parts))
    return false;
  Tag tag = *graph.tag_of(*tagged);
  const bool is_along = wrapped(op.arguments[1], *tagged) == tag.axis;
  if (is_along) tag.spans.clear();
  for (const at::Tensor& part : parts) {
    if (is_along) {
      std::ranges::copy(graph.read(part, tag.axis, op.name), std::back_inserter(tag.spans));
    } else {
      graph.tie(part, tag.axis, tag.spans, op.name);
    }
  }
  graph.set_tag(result_of(op), tag);
  return true;
}

/// Null for an op that is not known to keep channels apart.
Rule rule_for(std::string_view op) {
  using enum Channels;
  static const std::map<Channels, Rule> rules = {
      {kLinear, matmul_layer<0, 2, 0>},    {kMatmul, matmul_layer<0, 2, 1>},
      {kAddMatmul, matmul_layer<1, 0, 1>}, {kConvolution, convolution},
      {kEncoderLayer, encoder_layer},      {kPerChannel, per_channel},
      {kElementwise, elementwise},         {kUnchanged, moved<stays>},
      {kSpatial, moved<spatial>},          {kPadded, moved<padded>},
      {kAlongAxis, moved<along_another>},  {kSliced, moved<sliced>},
      {kReduced, moved<reduced>},          {kTransposed, moved<transposed>},
      {kPermuted, moved<permuted>},        {kReshaped, moved<reshaped>},
      {kConcatenated, concatenated}};
  const auto found = rules.find(op_info(out_of_place(op)).channels);
  return found == rules.end() ? nullptr : found->second;
}

/// Returns false for an op that is better traced through the ops that it calls.
bool is_followed_whole(std::string_view op) {
  return op_info(op).channels != Channels::kWrappedConvolution;
}

void follow(const OpCall& op, ChannelGraph& graph) {
  if (!op.results.empty() && op.results[0].isTensor()) {
    // What reads a view of a weight will tell how it is used.
    const at::Tensor first = tensor_at(op, 0);
    if (!op.writes_in_place && graph.is_stored(first) && result_of(op).is_alias_of(first)) return;
    if (const Rule rule = rule_for(op.name); rule != nullptr && rule(op, graph)) return;
  }
  for (const c10::IValue& argument : op.arguments) {
    if (argument.isTensor() || argument.isList()) block_argument(op, graph, argument);
  }
}

}  // namespace

Coupling trace_channels(const Model& model, const std::vector<Layer>& layers,
                        const std::vector<at::Tensor>& inputs) {
  ChannelGraph graph(layers);
  const InferenceScope scope(model);
  c10::IValue output;
  watch_ops([&] { output = scope.run(inputs); }, is_followed_whole,
            [&](const OpCall& op) { follow(op, graph); });
  graph.block(output, kAreOutputs);
  return graph.finish();
}

}  // namespace torchsmash
