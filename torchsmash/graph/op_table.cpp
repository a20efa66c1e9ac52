#include "torchsmash/graph/op_table.h"

#include <c10/util/StringUtil.h>

#include <map>

namespace torchsmash {
namespace {

std::map<std::string_view, OpInfo> make_op_table() {
  using enum Role;
  const std::vector<std::pair<std::string_view, OpInfo>> rows = {
      {"linear", {.weights = {{1, kLinear}}, .macs = Macs::kLinear, .channels = Channels::kLinear}},
      {"matmul",
       {.weights = {{0, kLinear}, {1, kLinear, 1}},
        .macs = Macs::kMatmul,
        .channels = Channels::kMatmul,
        .reads_stack = true}},
      {"mm",
       {.weights = {{0, kLinear}, {1, kLinear, 1}},
        .macs = Macs::kMatmul,
        .channels = Channels::kMatmul}},
      {"mv", {.weights = {{0, kLinear}}, .macs = Macs::kMatmul}},
      {"bmm", {.macs = Macs::kMatmul, .reads_stack = true}},
      {"dot", {.macs = Macs::kMatmul}},
      {"addmm",
       {.weights = {{1, kLinear}, {2, kLinear, 1}},
        .macs = Macs::kAddMatmul,
        .channels = Channels::kAddMatmul}},
      {"addmv addbmm _addmm_activation", {.macs = Macs::kAddMatmul}},
      {"baddbmm", {.macs = Macs::kAddMatmul, .reads_stack = true}},
      {"embedding embedding_bag", {.weights = {{0, kEmbedding}}}},
      {"index_select", {.weights = {{0, kEmbedding}}, .reads_stack = true}},
      {"convolution _convolution",
       {.weights = {{1, kConvolution}},
        .macs = Macs::kConvolution,
        .channels = Channels::kConvolution}},
      {"conv1d conv2d conv3d _convolution_mode",
       {.weights = {{1, kConvolution}}, .channels = Channels::kWrappedConvolution}},
      {"conv_transpose1d conv_transpose2d conv_transpose3d",
       {.weights = {{1, kConvolution, 1}}, .channels = Channels::kWrappedConvolution}},
      {"lstm gru rnn_tanh rnn_relu",
       {.weights = {{2, kRecurrent}, {3, kRecurrent}}, .macs = Macs::kRecurrent}},
      {"lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
       {.weights = {{2, kRecurrent}, {3, kRecurrent}}}},
      {"scaled_dot_product_attention", {.macs = Macs::kAttention}},
      {"_native_multi_head_attention",
       {.weights = {{5, kAttention}, {7, kAttention}}, .macs = Macs::kFusedAttention}},
      {"_transformer_encoder_layer_fwd",
       {.weights = {{3, kAttention}, {5, kAttention}, {14, kLinear}, {16, kLinear}},
        .channels = Channels::kEncoderLayer}},
      {"batch_norm",
       {.channels = Channels::kPerChannel, .is_epilogue = true, .keeps_layout = true}},
      {"instance_norm", {.channels = Channels::kPerChannel}},
      {"prelu", {.channels = Channels::kPerChannel, .is_epilogue = true}},
      {"add mul", {.channels = Channels::kElementwise, .keeps_layout = true}},
      {"sub rsub div true_divide pow maximum minimum addcmul lerp clamp_min clamp_max expand_as "
       "neg abs exp log sqrt rsqrt square erf sin cos softplus threshold",
       {.channels = Channels::kElementwise}},
      {"clamp tanh elu selu celu mish", {.channels = Channels::kElementwise, .is_epilogue = true}},
      {"sigmoid relu relu6 leaky_relu gelu silu hardtanh hardswish hardsigmoid",
       {.channels = Channels::kElementwise, .is_epilogue = true, .keeps_layout = true}},
      {"contiguous clone detach alias to type_as dropout feature_dropout alpha_dropout",
       {.channels = Channels::kUnchanged}},
      {"max_pool1d max_pool3d max_pool2d_with_indices avg_pool1d avg_pool3d adaptive_avg_pool1d "
       "adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d "
       "upsample_nearest1d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
       "upsample_bicubic2d upsample_trilinear3d",
       {.channels = Channels::kSpatial}},
      {"max_pool2d avg_pool2d adaptive_avg_pool2d upsample_nearest2d",
       {.channels = Channels::kSpatial, .keeps_layout = true}},
      {"pad constant_pad_nd reflection_pad1d reflection_pad2d replication_pad2d",
       {.channels = Channels::kPadded}},
      {"softmax log_softmax narrow", {.channels = Channels::kAlongAxis}},
      {"select", {.channels = Channels::kAlongAxis, .reads_stack = true}},
      {"slice", {.channels = Channels::kSliced}},
      {"mean", {.channels = Channels::kReduced, .keeps_layout = true}},
      {"sum amax amin", {.channels = Channels::kReduced}},
      {"t", {.channels = Channels::kTransposed}},
      {"transpose", {.channels = Channels::kTransposed, .reads_stack = true}},
      {"permute", {.channels = Channels::kPermuted}},
      {"view reshape flatten unflatten squeeze unsqueeze", {.channels = Channels::kReshaped}},
      {"cat", {.channels = Channels::kConcatenated, .keeps_layout = true}},
      {"concat", {.channels = Channels::kConcatenated}},
      {"dim size", {.keeps_layout = true}},
      {"einsum unbind index mT _grouped_mm", {.reads_stack = true}}};
  std::map<std::string_view, OpInfo> table;
  for (const auto& [names, info] : rows) {
    for (const std::string_view name : c10::split(names, ' ')) table[name] = info;
  }
  return table;
}

}  // namespace

const OpInfo& op_info(std::string_view name) {
  constexpr std::string_view kNamespace = "aten::";
  static const std::map<std::string_view, OpInfo> table = make_op_table();
  static const OpInfo unknown;
  if (name.starts_with(kNamespace)) name.remove_prefix(kNamespace.size());
  const auto found = table.find(name);
  return found == table.end() ? unknown : found->second;
}

}  // namespace torchsmash
