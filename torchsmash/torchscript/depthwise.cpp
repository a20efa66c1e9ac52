#include "torchsmash/torchscript/rewrites.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <algorithm>

namespace torchsmash {
namespace {

/// None unless the value is an attribute of `self`, or of a module in it.
c10::IValue attribute_in(const jit::Module& self, const jit::Value* value) {
  if (value == value->owningGraph()->inputs()[0]) return self._ivalue();
  const jit::Node* node = value->node();
  if (node->kind() != c10::prim::GetAttr) return {};
  const c10::IValue owner = attribute_in(self, node->input());
  return owner.isObject() ? owner.toObjectRef().getAttr(node->s(c10::attr::name)) : c10::IValue();
}

void free_width(jit::Node& convolution, const std::vector<jit::Module>& instances) {
  const std::optional<int> place = convolution.schema().argumentIndexWithName("groups");
  const std::optional<int64_t> groups =
      place ? jit::constant_as<int64_t>(convolution.input(*place)) : std::nullopt;
  if (!place || !groups || *groups == 1) return;
  const auto is_depthwise_in = [&](const jit::Module& self) {
    const c10::IValue weight = attribute_in(self, convolution.input(1));
    return weight.isTensor() && weight.toTensor().size(0) == *groups &&
           weight.toTensor().size(1) == 1;
  };
  if (!std::ranges::all_of(instances, is_depthwise_in)) return;
  const jit::WithInsertPoint here(&convolution);
  convolution.replaceInput(
      *place, convolution.owningGraph()->insert(c10::aten::size, {convolution.input(1), 0}));
}

}  // namespace

void free_depthwise_widths(const jit::Module& root) {
  for (const ScriptClass& each : classes_of(root)) {
    for (jit::GraphFunction* function : each.functions()) {
      jit::Graph& graph = *function->graph();
      // A scripted layer hands its weight to this method.
      if (each.type->findMethod("_conv_forward") != nullptr) jit::Inline(graph);
      for (const c10::Symbol kind :
           {c10::aten::conv1d, c10::aten::conv2d, c10::aten::conv3d, c10::aten::convolution,
            c10::aten::_convolution, c10::aten::_convolution_mode}) {
        for (jit::Node* node : nodes_of(graph, kind)) {
          if (node->owningGraph() == &graph) free_width(*node, each.instances);
        }
      }
      function->clear_optimized_graphs();
    }
  }
}

}  // namespace torchsmash
