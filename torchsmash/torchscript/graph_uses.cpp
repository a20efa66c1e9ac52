#include "torchsmash/torchscript/graph_uses.h"

#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/constant_propagation.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <algorithm>
#include <unordered_map>

#include "torchsmash/torchscript/slots.h"
#include "torchsmash/weights/packed/cpu_convolution.h"

namespace torchsmash {
namespace {

/// A weight, or a view of one.
struct View {
  const c10::TensorImpl* weight;
  bool transposed = false;
  bool reshaped = false;  ///< No kernel can follow such a view.

  bool copied = false;  ///< A write to a copy leaves the weight alone.

  bool is_restacked = false;  ///< It is one matrix of a batch.
  bool operator==(const View&) const = default;
};

/// What last set the scale of a value. The channels of a raw one may differ in size by any factor.
enum class Scale { kConstant, kLearned, kRaw };

/// What a value of a graph may be.
struct Origin {
  std::vector<jit::Module> modules;
  std::vector<View> views;    ///< For a container, those of all its items.
  std::vector<Origin> items;  ///< For a container whose items are known by their places.
  Scale scale = Scale::kConstant;

  void merge(const Origin& other) {
    scale = std::max(scale, other.scale);
    std::ranges::copy(other.modules, std::back_inserter(modules));
    for (const View& view : other.views) {
      if (std::ranges::count(views, view) == 0) views.push_back(view);
    }
  }
};

Origin origin_of(const c10::IValue& value) {
  Origin origin;
  if (value.isModule()) origin.modules.push_back(value.toModule());
  if (value.isTensor() && value.toTensor().defined())
    origin.views.push_back({value.toTensor().unsafeGetTensorImpl()});
  if (!value.isList()) return origin;
  for (const c10::IValue& item : value.toListRef())
    origin.merge(origin.items.emplace_back(origin_of(item)));
  return origin;
}

bool is_among(std::string_view op, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, op) > 0;
}

bool may_hold_tensor(const c10::TypePtr& type) {
  return type->kind() == c10::TensorType::Kind ||
         std::ranges::any_of(type->containedTypes(), may_hold_tensor);
}

std::optional<c10::IValue> constant_argument(const jit::Node& node, const char* name) {
  const c10::FunctionSchema* schema = node.maybeSchema();
  const auto index = schema == nullptr ? std::nullopt : schema->argumentIndexWithName(name);
  return index ? jit::toIValue(node.input(*index)) : std::nullopt;
}

bool has_argument(const jit::Node& node, const char* name, const c10::IValue& value) {
  const std::optional<c10::IValue> given = constant_argument(node, name);
  return given && *given == value;
}

/// Null unless the op may write to that input, or return a view of it.
const c10::AliasInfo* alias_of(const jit::Node& node, size_t input) {
  const c10::FunctionSchema* schema = node.maybeSchema();
  return schema != nullptr && input < schema->arguments().size()
             ? schema->arguments()[input].alias_info()
             : nullptr;
}

struct LayerUse {
  Role layer;
  int64_t output_axis = 0;
  bool fusable = true;
  int64_t groups = 1;
};

/// How `node` takes a weight as its input number `input`.
std::optional<LayerUse> layer_use(const jit::Node& node, std::string_view op, size_t input) {
  const std::vector<WeightArgument>& weights = op_info(op).weights;
  const auto weight = std::ranges::find(weights, input, &WeightArgument::place);
  if (weight == weights.end() || (op == "index_select" && !has_argument(node, "dim", 0)))
    return std::nullopt;
  if (weight->kind != Role::kConvolution) return LayerUse{weight->kind, weight->output_axis};
  const bool transposed = weight->output_axis == 1 || has_argument(node, "transposed", true);
  const std::optional<c10::IValue> given = constant_argument(node, "groups");
  const int64_t groups = given && given->isInt() ? given->toInt() : 0;
  return LayerUse{Role::kConvolution, transposed ? 1 : 0, !transposed && groups > 0, groups};
}

/// Whether a convolution's groups are `weight.size(0)`.
bool has_a_group_for_each_row(const jit::Node& node, size_t weight) {
  const jit::Node* groups = node.namedInput("groups")->node();
  return groups->kind() == c10::aten::size && groups->inputs().size() == 2 &&
         groups->input(0) == node.input(weight) && has_argument(*groups, "dim", 0);
}

/// Whether `node` swaps the axes of a matrix.
bool transposes(const jit::Node& node, std::string_view op) {
  if (is_among(op, {"t", "numpy_T", "mT"})) return true;
  if (op == "permute") return has_argument(node, "dims", std::vector<int64_t>{1, 0});
  const auto first = constant_argument(node, "dim0");
  const auto second = constant_argument(node, "dim1");
  return op == "transpose" && first && second && (first->toInt() + second->toInt()) % 2 != 0;
}

/// Follows weights through one inlined method.
class Walker {
 public:
  explicit Walker(ModuleUses& uses) : uses_(uses) {}

  void run(const jit::Module& self, jit::GraphFunction& method, Scale of_inputs) {
    jit::Graph* const graph = inlined(*method.graph());
    origins_[graph->inputs()[0]].modules = {self};
    for (const jit::Value* input : graph->inputs().slice(1)) origins_[input].scale = of_inputs;
    walk(*graph->block());
    for (const View& view : origins_[graph->outputs()[0]].views)
      uses_.tensors[view.weight].other_op = "return";
  }

 private:
  jit::Graph* inlined(jit::Graph& original) {
    std::shared_ptr<jit::Graph>& graph = graphs_.emplace_back(original.copy());
    jit::Inline(*graph);
    // This drops the branches of options that are off, such as the one in which max_norm writes.
    jit::ConstantPropagationImmutableTypes(graph);
    return graph.get();
  }

  void walk(jit::Block& block) {
    for (jit::Node* node : block.nodes()) {
      if (!follow_structure(*node)) follow_op(*node);
    }
  }

  void merge(at::ArrayRef<jit::Value*> to, at::ArrayRef<jit::Value*> from) {
    for (size_t i = 0; i < std::min(to.size(), from.size()); ++i) {
      if (to[i] != from[i]) origins_[to[i]].merge(origins_[from[i]]);
    }
  }

  void follow_attribute(jit::Node& node) {
    const std::string& name = node.s(c10::attr::name);
    for (const jit::Module& module : origins_[node.input(0)].modules) {
      if (!module.hasattr(name)) continue;
      const Origin held = origin_of(module.attr(name));
      if (node.kind() == c10::prim::SetAttr) {
        for (const View& view : held.views) uses_.tensors[view.weight].writing_op = "an assignment";
        continue;
      }
      for (const View& view : held.views) uses_.fetched.insert(view.weight);
      origins_[node.output()].merge(held);
      origins_[node.output()].items = held.items;
    }
  }

  /// The item at `index`, or any of them if that is not known.
  Origin item_of(jit::Value* container, std::optional<int64_t> index) {
    const Origin& all = origins_[container];
    if (index && *index >= 0 && *index < std::ssize(all.items)) return all.items[*index];
    return {.modules = all.modules, .views = all.views, .scale = all.scale};
  }

  bool follow_structure(jit::Node& node) {
    const c10::Symbol kind = node.kind();
    if (kind == c10::prim::GetAttr || kind == c10::prim::SetAttr) {
      follow_attribute(node);
      return kind == c10::prim::GetAttr;
    }
    if (kind == c10::prim::Loop) {
      jit::Block& body = *node.blocks()[0];
      merge(body.inputs().slice(1), node.inputs().slice(2));
      walk(body);
      merge(node.outputs(), node.inputs().slice(2));
      merge(node.outputs(), body.outputs().slice(1));
    } else if (kind == c10::prim::fork) {
      jit::Graph& inner = *inlined(*node.g(c10::attr::Subgraph));
      merge(inner.inputs(), node.inputs());
      walk(*inner.block());
    } else if (!node.blocks().empty()) {
      for (jit::Block* block : node.blocks()) {
        walk(*block);
        merge(node.outputs(), block->outputs());
      }
    } else if (kind == c10::prim::ListConstruct || kind == c10::prim::TupleConstruct) {
      Origin& all = origins_[node.output()];
      for (jit::Value* item : node.inputs()) all.merge(all.items.emplace_back(origins_[item]));
    } else if (kind == c10::prim::ListUnpack || kind == c10::prim::TupleUnpack) {
      for (size_t i = 0; i < node.outputs().size(); ++i)
        origins_[node.output(i)] = item_of(node.input(), i);
    } else if (kind == c10::aten::__getitem__ || kind == c10::prim::TupleIndex) {
      const bool is_place = node.input(1)->type()->kind() == c10::IntType::Kind;
      origins_[node.output()] = item_of(
          node.input(0), is_place ? jit::constant_as<int64_t>(node.input(1)) : std::nullopt);
    } else if (kind == c10::prim::unchecked_cast || kind == c10::aten::_unwrap_optional ||
               (kind == c10::aten::list && node.input()->type()->kind() == c10::ListType::Kind)) {
      origins_[node.output()] = origins_[node.input()];
    } else {
      return false;
    }
    return true;
  }

  void follow_op(jit::Node& node) {
    const std::string_view op = node.kind().toUnqualString();
    const bool drops = op.find("dropout") != std::string_view::npos &&
                       has_argument(node, "train", true) && !has_argument(node, "p", 0.0);
    const bool normalizes = op == "batch_norm" && has_argument(node, "training", true) &&
                            !has_argument(node, "running_mean", {});
    if (drops || normalizes) uses_.training_op = op;
    if ((op == "dropout" && !constant_argument(node, "train")) ||
        (op == "batch_norm" && !constant_argument(node, "training"))) {
      uses_.modal_op = op;
    }
    for (size_t input = 0; input < node.inputs().size(); ++input) {
      for (const View view : std::vector(origins_[node.input(input)].views)) {
        if (input != 0 || !follow_view(node, op, view)) record(node, op, input, view);
      }
    }
    const Scale scale = scale_after(node, op);
    for (const jit::Value* output : node.outputs()) {
      if (may_hold_tensor(output->type())) origins_[output].scale = scale;
    }
  }

  Scale scale_after(const jit::Node& node, std::string_view op) {
    if (op.starts_with("fft_") || op == "stft") return Scale::kRaw;
    if (op.ends_with("_norm") && !op.starts_with("linalg")) return Scale::kLearned;
    Scale scale = Scale::kConstant;
    for (size_t input = 0; input < node.inputs().size(); ++input) {
      const Origin& origin = origins_[node.input(input)];
      if (origin.scale == Scale::kLearned ||
          (!origin.views.empty() && layer_use(node, op, input))) {
        scale = Scale::kLearned;
        break;
      }
      scale = std::max(scale, origin.scale);
    }
    return scale != Scale::kConstant && is_among(op, {"log", "log2", "log10", "log1p"})
               ? Scale::kRaw
               : scale;
  }

  bool reads_raw_input(const jit::Node& node) {
    return std::ranges::any_of(
        node.inputs().slice(0, std::min<size_t>(2, node.inputs().size())),
        [&](const jit::Value* input) { return origins_[input].scale == Scale::kRaw; });
  }

  bool follow_view(jit::Node& node, std::string_view op, View view) {
    if (view.weight->dim() == 2 && !view.reshaped && transposes(node, op)) {
      view.transposed = !view.transposed;
    } else if (!is_among(op, {"to", "detach", "data", "slice", "narrow", "chunk", "split",
                              "split_with_sizes", "ConstantChunk"})) {
      const c10::AliasInfo* alias = alias_of(node, 0);
      const bool gathers = is_among(op, {"cat", "stack", "index"}) ||
                           (op == "index_select" && (view.reshaped || view.weight->dim() == 3));
      if (!gathers && (alias == nullptr || alias->isWrite())) return false;
      view.is_restacked = view.is_restacked || op == "stack";
      view.reshaped = true;
      view.copied = view.copied || alias == nullptr;
    }
    for (jit::Value* output : node.outputs()) origins_[output].merge({.views = {view}});
    return true;
  }

  void record(jit::Node& node, std::string_view op, size_t input, const View& view) {
    const c10::AliasInfo* alias = alias_of(node, input);
    if (alias != nullptr && alias->isWrite() && !view.copied) {
      uses_.tensors[view.weight].writing_op = node.kind().toQualString();
      return;
    }
    const bool gives_tensor = std::ranges::any_of(
        node.outputs(), [](jit::Value* out) { return may_hold_tensor(out->type()); });
    const bool takes_type = input > 0 && is_among(op, {"type_as", "to"});
    if ((!gives_tensor && !node.outputs().empty()) || takes_type || view.weight->dim() < 2) return;

    GraphUses& uses = uses_.tensors[view.weight];
    std::optional<LayerUse> use = layer_use(node, op, input);
    if (use && use->groups == 0 && has_a_group_for_each_row(node, input))
      use = LayerUse{Role::kConvolution, use->output_axis, use->output_axis == 0,
                     view.weight->sizes()[0]};
    const bool multiplies_batch = is_among(op, {"bmm", "einsum"}) || (op == "baddbmm" && input > 0);
    if (view.weight->dim() == 3 && (multiplies_batch || (use && use->layer == Role::kLinear)))
      uses.is_stack = true;
    if (view.is_restacked && multiplies_batch) use = LayerUse{Role::kLinear};
    if (use && (view.reshaped || (use->layer == Role::kConvolution) == (view.weight->dim() > 2))) {
      const int64_t axis = view.reshaped     ? 0
                           : view.transposed ? 1 - use->output_axis
                                             : use->output_axis;
      const bool fusable =
          use->fusable && !view.reshaped && suits_cpu_kernels(view.weight->sizes(), use->groups);
      uses.merge({.layer = use->layer,
                  .output_axis = axis,
                  .fusable = fusable,
                  .is_grouped = use->groups > 1,
                  .reads_raw_input = use->layer != Role::kEmbedding && reads_raw_input(node)});
    } else if (is_among(op, {"add", "add_"})) {
      uses.is_added = true;
    } else {
      uses.other_op = node.kind().toQualString();
    }
  }

  ModuleUses& uses_;
  std::vector<std::shared_ptr<jit::Graph>> graphs_;
  std::unordered_map<const jit::Value*, Origin> origins_;
};

}  // namespace

void GraphUses::merge(const GraphUses& later) {
  const bool are_both_layers = layer && later.layer;
  fusable = fusable && later.fusable;
  is_grouped = is_grouped || later.is_grouped;
  has_both_axes =
      has_both_axes || later.has_both_axes || (are_both_layers && output_axis != later.output_axis);
  is_head = is_head || later.is_head || (layer == Role::kEmbedding && later.layer == Role::kLinear);
  reads_raw_input = reads_raw_input || later.reads_raw_input;
  is_stack = is_stack || later.is_stack;
  is_added = is_added || later.is_added;
  if (!layer) std::tie(layer, output_axis) = std::tie(later.layer, later.output_axis);
  if (other_op.empty()) other_op = later.other_op;
  if (writing_op.empty()) writing_op = later.writing_op;
}

ModuleUses find_uses(const jit::Module& root) {
  ModuleUses uses;
  const auto is_unread = [&](const Slot& slot) {
    return slot.tensor.dim() >= 2 && !uses.tensors.contains(slot.tensor.unsafeGetTensorImpl());
  };
  for (const ScriptClass& each : classes_of(root)) {
    for (const jit::Module& module : each.instances) {
      // A submodule's methods can be called from outside too.
      if (module._ivalue() != root._ivalue() && !has_hooks(module) &&
          std::ranges::none_of(own_slots(module), is_unread))
        continue;
      const Scale of_inputs = module._ivalue() == root._ivalue() ? Scale::kRaw : Scale::kLearned;
      for (jit::GraphFunction* function : each.functions())
        Walker(uses).run(module, *function, of_inputs);
    }
  }
  return uses;
}

}  // namespace torchsmash
