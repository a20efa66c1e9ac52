#include "torchsmash/graph/optimized/layouts.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "torchsmash/graph/executor.h"
#include "torchsmash/graph/optimized/dataflow.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/packed/cpu_convolution.h"

namespace torchsmash {
namespace {

/// `reshape` copies a tensor whose strides do not allow the view.
void replace_by_reshape(Node& view) {
  Node reshape = dispatcher_node(c10::Dispatcher::singleton().findSchemaOrThrow(
      view.op == "view_as" ? "aten::reshape_as" : "aten::reshape", ""));
  reshape.operands = std::move(view.operands);
  reshape.results = std::move(view.results);
  view = std::move(reshape);
}

/// Spares an op LibTorch's transposition of a channels-last tensor, which is several times slower
/// than ours. One that `takes_images` needs none, but an odd stride in a batch of one misleads it.
at::Tensor in_usual_layout(const at::Tensor& x, bool takes_images) {
  if (!is_plain_float(x) || x.dim() < 3 || x.numel() == 0 || x.is_contiguous()) return x;
  const at::Tensor pixels = x.movedim(1, -1);
  if (!pixels.is_contiguous()) return x;
  return takes_images && x.dim() > 3 ? pixels.view(-1).view(pixels.sizes()).movedim(-1, 1)
                                     : to_channels_first(pixels);
}

}  // namespace

void adapt_to_any_layout(Node& node) {
  if (!is_aten(node)) return;
  if (is_among(node.op, "view _unsafe_view view_as") && node.schema->overload_name() != "dtype")
    return replace_by_reshape(node);
  const bool takes_images = node.op.starts_with("upsample_") || node.op == "group_norm";
  if (!takes_images && !is_among(node.op, "instance_norm conv_transpose1d max_pool1d avg_pool1d"))
    return;
  node.run = [takes_images, run = std::move(node.run)](const Node& self, c10::Stack& stack) {
    stack[0] = in_usual_layout(stack[0].toTensor(), takes_images);
    run(self, stack);
  };
}

}  // namespace torchsmash
