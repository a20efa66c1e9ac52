#include "torchsmash/graph/optimized/optimized_graph.h"

#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "torchsmash/base/thread_mode.h"
#include "torchsmash/graph/optimized/constant_folding.h"
#include "torchsmash/graph/optimized/fused_kernels.h"
#include "torchsmash/graph/optimized/fusion.h"
#include "torchsmash/graph/optimized/padding_folding.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/packed/cpu_convolution.h"

namespace torchsmash {

OptimizedGraph::OptimizedGraph(const Graph& graph, const std::vector<bool>& is_held)
    : graph_(fuse_graph(fold_padding(fold_constant_nodes(graph, is_held), is_held), is_held)) {}

bool OptimizedGraph::is_allowed() {
  return !ThreadMode::has(ThreadMode::kOpByOp) && !is_tracing() &&
         !at::autocast::is_autocast_enabled(at::kCPU) &&
         !c10::impl::TorchDispatchModeTLS::any_modes_set();
}

bool OptimizedGraph::suits(c10::ArrayRef<c10::IValue> inputs) {
  bool has_packed = false;
  for (const c10::IValue& input : inputs) {
    if (!input.isTensor()) continue;
    const at::Tensor& tensor = input.toTensor();
    if (at::GradMode::is_enabled() && tensor.requires_grad()) return false;
    if (has_packed || !tensor.defined() || !tensor.is_cpu()) continue;
    const Source* source = source_of(tensor);
    has_packed = source != nullptr && source->packed != nullptr;
  }
  return has_packed && is_allowed();
}

c10::Stack OptimizedGraph::run(c10::Stack inputs) const {
  const Workspace::Call call(workspace_);
  c10::Stack outputs = run_graph(graph_, std::move(inputs));
  for (const c10::IValue& output : outputs) {
    output.visit([](const c10::IValue& part) {
      if (part.isTensor()) Workspace::detach(part.toTensor());
      return part.isObject();  // A module holds nothing from the workspace.
    });
  }
  return outputs;
}

FusedOps OptimizedGraph::fused_ops() const {
  FusedOps counts;
  for (const Node& node : graph_.nodes) {
    if (is_fused(node) || node.op == kSharedInputOp || node.op == kStaticLinkOp ||
        node.op == kConstantsOp)
      ++counts[node.op];
    if (!is_fused(node)) continue;
    for (const Node& inner : node.bodies[0].nodes) {
      if (is_fused(inner)) ++counts[inner.op];
    }
  }
  return counts;
}

at::Tensor in_format(const at::Tensor& tensor, at::MemoryFormat format) {
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_contiguous(format))
    return tensor;
  if (format == at::MemoryFormat::Contiguous && tensor.dim() > 2 && is_plain_float(tensor))
    return to_channels_first(tensor.movedim(1, -1));
  return tensor.contiguous(format);
}

}  // namespace torchsmash
