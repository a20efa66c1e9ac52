#include "torchsmash/graph/weight_uses.h"

#include <algorithm>

#include "torchsmash/graph/op_table.h"
#include "torchsmash/weights/packed/cpu_convolution.h"

namespace torchsmash {
namespace {

bool is_among(std::string_view op, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, op) > 0;
}

struct LayerUse {
  Role layer;
  int64_t output_axis = 0;
  bool fusable = true;
  int64_t groups = 1;
};

class OpFollower {
 public:
  OpFollower(const OpSite& site, ModuleUses& uses)
      : site_(site), op_(site.name.substr(site.name.rfind(':') + 1)), uses_(uses) {}

  Flow follow() {
    record_mode();
    Flow result{.scale = scale_after()};
    for (size_t input = 0; input < site_.inputs.size(); ++input) {
      for (const WeightView& view : site_.inputs[input].views) {
        if (const auto shown = input == 0 ? view_after(view) : std::nullopt) {
          result.merge({.views = {*shown}});
        } else {
          record(input, view);
        }
      }
    }
    return result;
  }

 private:
  std::optional<c10::IValue> argument(const char* name) const {
    const auto index =
        site_.schema == nullptr ? std::nullopt : site_.schema->argumentIndexWithName(name);
    return index ? site_.constant(*index) : std::nullopt;
  }

  bool has_argument(const char* name, const c10::IValue& value) const {
    const std::optional<c10::IValue> given = argument(name);
    return given && *given == value;
  }

  /// Null unless the op may write to that input, or return a view of it.
  const c10::AliasInfo* alias_of(size_t input) const {
    return site_.schema != nullptr && input < site_.schema->arguments().size()
               ? site_.schema->arguments()[input].alias_info()
               : nullptr;
  }

  /// How the op takes a weight as its input number `input`.
  std::optional<LayerUse> layer_use(size_t input) const {
    const std::vector<WeightArgument>& weights = op_info(op_).weights;
    const auto weight = std::ranges::find(weights, input, &WeightArgument::place);
    if (weight == weights.end() || (op_ == "index_select" && !has_argument("dim", 0)))
      return std::nullopt;
    if (weight->kind != Role::kConvolution) return LayerUse{weight->kind, weight->output_axis};
    const bool transposed = weight->output_axis == 1 || has_argument("transposed", true);
    const std::optional<c10::IValue> given = argument("groups");
    const int64_t groups = given && given->isInt() ? given->toInt() : 0;
    return LayerUse{Role::kConvolution, transposed ? 1 : 0, !transposed && groups > 0, groups};
  }

  /// Whether the op swaps the axes of a matrix.
  bool transposes() const {
    if (is_among(op_, {"t", "numpy_T", "mT"})) return true;
    if (op_ == "permute") return has_argument("dims", std::vector<int64_t>{1, 0});
    const auto first = argument("dim0");
    const auto second = argument("dim1");
    return op_ == "transpose" && first && second &&
           (first->toInt() % 2 == 0) != (second->toInt() % 2 == 0);
  }

  void record_mode() {
    const bool drops = op_.find("dropout") != std::string_view::npos &&
                       has_argument("train", true) && !has_argument("p", 0.0);
    const bool normalizes = is_among(op_, {"batch_norm", "_native_batch_norm_legit_functional"}) &&
                            has_argument("training", true) && !has_argument("running_mean", {});
    if (drops || normalizes) uses_.training_op = op_;
    if ((op_ == "dropout" && !argument("train")) || (op_ == "batch_norm" && !argument("training")))
      uses_.modal_op = op_;
  }

  Scale scale_after() const {
    if (op_.starts_with("fft_") || op_.starts_with("_fft_") || op_ == "stft") return Scale::kRaw;
    if ((op_.ends_with("_norm") && !op_.starts_with("linalg")) ||
        op_.starts_with("_native_batch_norm"))
      return Scale::kLearned;
    Scale scale = Scale::kConstant;
    for (size_t input = 0; input < site_.inputs.size(); ++input) {
      const Flow& flow = site_.inputs[input];
      if (flow.scale == Scale::kLearned || (!flow.views.empty() && layer_use(input))) {
        scale = Scale::kLearned;
        break;
      }
      scale = std::max(scale, flow.scale);
    }
    return scale != Scale::kConstant && is_among(op_, {"log", "log2", "log10", "log1p"})
               ? Scale::kRaw
               : scale;
  }

  bool reads_raw_input() const {
    const auto first =
        c10::ArrayRef(site_.inputs).slice(0, std::min<size_t>(2, site_.inputs.size()));
    return std::ranges::count(first, Scale::kRaw, &Flow::scale) > 0;
  }

  /// Returns what the result shows of a weight in the first input, if it shows it at all.
  std::optional<WeightView> view_after(WeightView view) const {
    if (view.weight->dim() == 2 && !view.reshaped && transposes()) {
      view.transposed = !view.transposed;
    } else if (!is_among(op_, {"to", "detach", "data", "slice", "narrow", "chunk", "split",
                               "split_with_sizes", "ConstantChunk"})) {
      const c10::AliasInfo* alias = alias_of(0);
      const bool gathers = is_among(op_, {"cat", "stack", "index"}) ||
                           (op_ == "index_select" && (view.reshaped || view.weight->dim() == 3));
      if (!gathers && (alias == nullptr || alias->isWrite())) return std::nullopt;
      view.is_restacked = view.is_restacked || op_ == "stack";
      view.reshaped = true;
      view.copied = view.copied || alias == nullptr;
    }
    return view;
  }

  void record(size_t input, const WeightView& view) {
    const c10::AliasInfo* alias = alias_of(input);
    if (alias != nullptr && alias->isWrite() && !view.copied) {
      uses_.tensors[view.weight].writing_op = site_.name;
      return;
    }
    const bool takes_type = input > 0 && is_among(op_, {"type_as", "to"});
    if (site_.gives_only_numbers || takes_type || view.weight->dim() < 2) return;

    GraphUses& uses = uses_.tensors[view.weight];
    std::optional<LayerUse> use = layer_use(input);
    if (use && use->groups == 0 && site_.has_group_for_each_row)
      use = LayerUse{Role::kConvolution, use->output_axis, use->output_axis == 0,
                     view.weight->sizes()[0]};
    const bool multiplies_batch =
        is_among(op_, {"bmm", "einsum", "_grouped_mm"}) || (op_ == "baddbmm" && input > 0);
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
                  .groups = use->groups,
                  .reads_raw_input = use->layer != Role::kEmbedding && reads_raw_input()});
    } else if (is_among(op_, {"add", "add_"})) {
      uses.is_added = true;
    } else {
      uses.other_op = site_.name;
    }
  }

  const OpSite& site_;
  std::string_view op_;
  ModuleUses& uses_;
};

}  // namespace

void GraphUses::merge(const GraphUses& later) {
  const bool are_both_layers = layer && later.layer;
  fusable = fusable && later.fusable;
  groups = std::max(groups, later.groups);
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

void Flow::merge(const Flow& other) {
  scale = std::max(scale, other.scale);
  for (const WeightView& view : other.views) {
    if (std::ranges::count(views, view) == 0) views.push_back(view);
  }
}

bool may_hold_tensor(const c10::TypePtr& type) {
  return type->kind() == c10::TensorType::Kind ||
         std::ranges::any_of(type->containedTypes(), may_hold_tensor);
}

Flow follow_op(const OpSite& site, ModuleUses& uses) { return OpFollower(site, uses).follow(); }

}  // namespace torchsmash
