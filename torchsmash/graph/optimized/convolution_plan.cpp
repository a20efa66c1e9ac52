#include "torchsmash/graph/optimized/convolution_plan.h"

#include "torchsmash/graph/optimized/fused_operation.h"
#include "torchsmash/graph/optimized/fusion.h"
#include "torchsmash/weights/packed/output_memory.h"

namespace torchsmash {
namespace {

/// Does what `count_readers` does, but counts the readers within fused nodes.
std::vector<int64_t> count_inner_readers(const Graph& body) {
  if (!is_fused(body.nodes[0])) return count_readers(body);
  std::vector<int64_t> counts(body.names.size());
  for (const Node& node : body.nodes) {
    const std::vector<int64_t> inner = count_readers(node.bodies[0]);
    for (const ValueId input : node.bodies[0].inputs)
      counts[*outer_value(node, input)] += inner[input];
  }
  return counts;
}

}  // namespace

Computed ConvolutionPlan::with(const Graph& body, const Frame& frame, at::IntArrayRef x,
                               const Links& links,
                               c10::function_ref<Computed(ConvolutionPlan&)> use) {
  std::shared_ptr<ConvolutionPlan> plan;
  const auto swap = [&](std::shared_ptr<ConvolutionPlan>& kept) { kept.swap(plan); };
  links.plan->withLock(swap);
  if (plan == nullptr || !plan->renew(frame, x, links)) {
    plan = std::make_shared<ConvolutionPlan>();
    if (!plan->prepare(body, frame, x, links)) return {};
  }
  Computed done = use(*plan);
  for (FusedConvolution& layer : plan->layers_) layer.epilogue.release_residual();
  if (plan->nodes_ == body.nodes.size()) links.plan->withLock(swap);
  return done;
}

bool ConvolutionPlan::renew(const Frame& frame, at::IntArrayRef x, const Links& links) {
  return x.equals(input_sizes_) &&
         std::ranges::all_of(
             operands_, [&](const auto& one) { return one.second.equals(frame[one.first]); }) &&
         std::ranges::all_of(residuals_, [&](const auto& one) {
           return one.second && layers_[one.first].set_residual(frame[*one.second], links);
         });
}

bool ConvolutionPlan::prepare(const Graph& body, const Frame& frame, at::IntArrayRef x,
                              const Links& links) {
  const Workspace::Call lasting(std::nullopt);
  input_sizes_ = at::DimVector(x);
  if (is_fused(body.nodes[0])) {
    for (const Node& node : body.nodes) {
      if (!add_layer(node.bodies[0], frame_of(node, frame), links, &node)) return false;
    }
    nodes_ = body.nodes.size();
    prepare_block(is_grouped(body.nodes[0].bodies[0].nodes[0]) ? 0 : 1);
  } else {
    if (!add_layer(body, frame, links, nullptr)) return false;
    nodes_ = first().epilogue.nodes();
  }
  if (nodes_ == body.nodes.size()) copy_operands(body, frame);
  return true;
}

bool ConvolutionPlan::add_layer(const Graph& body, const Frame& frame, const Links& links,
                                const Node* within_block) {
  std::optional<FusedConvolution> layer = FusedConvolution::of(
      body, frame,
      layers_.empty() ? at::IntArrayRef(input_sizes_) : layers_.back().epilogue.sizes(), links);
  if (!layer || (within_block != nullptr && layer->epilogue.nodes() < body.nodes.size()))
    return false;
  if (const Operand* residual = layer->epilogue.residual_operand()) {
    residuals_.emplace_back(layers_.size(), within_block == nullptr
                                                ? residual->value
                                                : outer_value(*within_block, residual->value));
  }
  layers_.push_back(*std::move(layer));
  return true;
}

void ConvolutionPlan::prepare_block(size_t middle) {
  const auto is_ready = [](const FusedConvolution& one) { return one.ready.has_value(); };
  if (input_sizes_.size() != 4 || !std::ranges::all_of(layers_, is_ready)) return;
  const FusedConvolution& last = layers_.back();
  ConvolutionBlock block = {middle > 0 ? &*layers_[0].ready : nullptr, &*layers_[middle].ready,
                            middle + 1 < layers_.size() ? &*last.ready : nullptr};
  if (!block.depthwise->is_depthwise() || !block.depthwise->transform.is_identity() ||
      (block.projection != nullptr && !block.projection->is_pointwise()))
    return;
  if (block.projection != nullptr && last.reads_codes()) {
    block.quantizer = &quantizer_.emplace(last.packed->transform(), block.projection->shape[1]);
    if (block.expansion != nullptr)
      integers_ = IntegerDepthwise::between(*block.expansion, *block.depthwise, *quantizer_);
    if (integers_) block.integers = &*integers_;
  }
  block_ = block;
}

// A fused convolution's image is its first operand.
void ConvolutionPlan::copy_operands(const Graph& body, const Frame& frame) {
  std::vector<int64_t> readers = count_inner_readers(body);
  --readers[body.inputs[0]];
  for (const auto& [layer, residual] : residuals_) {
    if (residual) --readers[*residual];
  }
  for (const ValueId input : body.inputs) {
    if (readers[input] > 0) operands_.emplace_back(input, frame[input]);
  }
}

at::Tensor ConvolutionPlan::run(at::Tensor image, StaticLink* output) {
  FusedConvolution& last = layers_.back();
  if (!block_ || (!integers_ && !is_worth_bands(*block_, image.sizes()))) {
    for (size_t i = 0; i + 1 < layers_.size(); ++i)
      image =
          layers_[i + 1].input_from([&](StaticLink* link) { return layers_[i].run(image, link); });
    return last.run(image, output);
  }
  for (const FusedConvolution& layer : layers_) layer.count_call();
  if (quantizer_) quantizer_->forget_nan();
  return last.produce(output, [&] {
    convolve_block(*block_, image);
    if (quantizer_ && quantizer_->has_nan())
      convolve_block({block_->expansion, block_->depthwise, block_->projection}, image);
  });
}

}  // namespace torchsmash
