#include "torchsmash/analysis/call_trace.h"

#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "torchsmash/analysis/mac_counter.h"
#include "torchsmash/analysis/op_watcher.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/graph/op_table.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/weights/dispatch/observer.h"

namespace torchsmash {
namespace {

/// Observing their weights decomposes PyTorch's fused layers, so their inner ops count as the
/// steps.
bool is_one_step(std::string_view op) {
  return op != "aten::_transformer_encoder_layer_fwd" && op != "aten::_native_multi_head_attention";
}

std::vector<at::Tensor> tensors_with_storage(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  const auto add = [&](const c10::IValue& item) {
    if (item.isTensor() && item.toTensor().defined() && item.toTensor().has_storage())
      tensors.push_back(item.toTensor());
    return false;
  };
  for (const c10::IValue& value : values) value.visit(add);
  return tensors;
}

/// The values that depend on the model's inputs, and the steps that read and write them.
class Dataflow {
 public:
  void add_input(const at::Tensor& tensor, size_t place) {
    if (tensor.defined() && tensor.has_storage()) define(tensor, fmt::format("input {}", place));
  }

  /// Records that a layer reads `input` in the op that is running.
  void note_layer(size_t layer, const std::string& name, const at::Tensor& input) {
    layer_name_ = name;
    if (const auto value = find(input)) layer_reads_.emplace(*value, layer);
  }

  void add_op(const OpCall& op) {
    const auto layer_reads = std::exchange(layer_reads_, {});
    const std::string layer_name = std::exchange(layer_name_, {});
    std::vector<at::Tensor> outputs = tensors_with_storage(op.results);
    std::set<size_t> reads;
    for (const at::Tensor& input : tensors_with_storage(op.arguments)) {
      if (const auto value = find(input)) reads.insert(*value);
    }
    if (!op.writes_in_place)
      std::erase_if(outputs, [&](const at::Tensor& output) { return find(output).has_value(); });
    if (reads.empty() || outputs.empty()) return;  // The op gives a constant, a view or a shape.
    ++step_;
    for (const size_t index : reads) {
      Value& value = values_[index];
      value.last = step_;
      ++value.reads;
      const auto [first, end] = layer_reads.equal_range(index);
      value.has_other_reader = value.has_other_reader || first == end;
      for (auto read = first; read != end; ++read) value.readers.insert(read->second);
    }
    for (const at::Tensor& output : outputs) {
      define(output, layer_name.empty() ? fmt::format("the result of {}", op.name)
                                        : fmt::format("the output of '{}'", layer_name));
    }
    if (op_info(out_of_place(op.name)).is_epilogue && reads.size() == 1 && outputs.size() == 1)
      values_.back().fused_from = *reads.begin();
  }

  void add_output(const at::Tensor& tensor) {
    if (const auto index = find(tensor)) {
      values_[*index].last = step_;
      values_[*index].has_other_reader = true;
      ++values_[*index].reads;
    }
  }

  Liveness liveness(int64_t samples) {
    std::vector<bool> is_stored(values_.size(), true);
    for (Value& value : values_) {
      const Value* source = value.fused_from ? &values_[*value.fused_from] : nullptr;
      if (source == nullptr || source->reads > 1 || source->first == 0) continue;
      is_stored[*value.fused_from] = false;
      value.first = source->first;
      value.name = source->name;
    }
    Liveness result{.cuts = std::vector<std::vector<size_t>>(step_ + 1)};
    for (size_t i = 0; i < values_.size(); ++i) {
      const Value& value = values_[i];
      if (!is_stored[i] || value.elements == 0) continue;
      for (size_t step = value.first; step <= value.last; ++step)
        result.cuts[step].push_back(result.tensors.size());
      result.tensors.push_back({value.name,
                                static_cast<double>(value.elements) / static_cast<double>(samples),
                                value.bits});
      if (!value.has_other_reader)
        result.tensors.back().readers.assign(value.readers.begin(), value.readers.end());
    }
    return result;
  }

 private:
  struct Value {
    std::string name;
    int64_t elements = 0;
    int bits = 0;
    size_t first = 0;  ///< The first and last step. Inputs are at step 0.
    size_t last = 0;
    int reads = 0;
    std::set<size_t> readers = {};
    bool has_other_reader = false;
    std::optional<size_t> fused_from = {};
  };

  /// The key is weak, so that the memory is freed as usual but its address is not reused.
  using Key = c10::weak_intrusive_ptr<c10::StorageImpl>;

  std::optional<size_t> find(const at::Tensor& tensor) const {
    if (!tensor.defined() || !tensor.has_storage()) return std::nullopt;
    const auto found = current_.find(tensor.storage().getWeakStorageImpl());
    return found == current_.end() ? std::nullopt : std::optional(found->second);
  }

  void define(const at::Tensor& tensor, std::string name) {
    const auto size = static_cast<int64_t>(tensor.element_size());
    values_.push_back({std::move(name), static_cast<int64_t>(tensor.storage().nbytes()) / size,
                       static_cast<int>(8 * size), step_, step_});
    current_[tensor.storage().getWeakStorageImpl()] = values_.size() - 1;
  }

  std::vector<Value> values_;
  std::map<Key, size_t> current_;
  size_t step_ = 0;
  std::multimap<size_t, size_t> layer_reads_;
  std::string layer_name_;
};

int64_t macs_of(const WeightUse& use, const at::Tensor& weight) {
  if (use.kind == WeightUse::Kind::kMatmul) return use.input.numel() * use.outputs;
  const ConvolutionGeometry& geometry = *use.geometry;
  int64_t places = use.input.size(0);
  for (int64_t i = 0; i + 2 < use.input.dim(); ++i) {
    const int64_t length = use.input.size(i + 2);
    const int64_t reach = geometry.dilation[i] * (weight.size(i + 2) - 1) + 1;
    places *= geometry.transposed
                  ? length
                  : (length + 2 * geometry.padding[i] - reach) / geometry.stride[i] + 1;
  }
  return places * weight.numel();
}

}  // namespace

CallTrace trace_call(const Model& model, const std::vector<Layer>& layers,
                     const std::vector<at::Tensor>& inputs) {
  const int64_t samples = inputs[0].dim() == 0 ? 1 : inputs[0].size(0);
  const DataModule copies({{inputs}});
  const InferenceScope scope(model);
  CallTrace trace{.uses = std::vector<std::vector<LayerUse>>(layers.size()),
                  .macs = std::vector<double>(layers.size())};
  trace.all_macs = static_cast<double>(count_macs([&] { scope.run(copies.batch(0).inputs); })) /
                   static_cast<double>(samples);
  Dataflow flow;
  std::mutex mutex;
  std::deque<ScopedObserver> observers;
  for (size_t i = 0; i < layers.size(); ++i) {
    const auto observe = [&, i](const WeightUse& use) {
      if (use.kind != WeightUse::Kind::kMatmul && use.geometry == nullptr) return;
      const std::scoped_lock lock(mutex);
      flow.note_layer(i, layers[i].name(), use.input);
      trace.macs[i] +=
          static_cast<double>(macs_of(use, layers[i].tensor())) / static_cast<double>(samples);
      trace.uses[i].push_back(
          {use.input.sizes().vec(),
           use.geometry == nullptr ? std::nullopt : std::optional(*use.geometry), use.outputs});
    };
    if (layers[i].usage.role == Role::kOther) continue;
    for (const at::Tensor& holder : layers[i].holders) observers.emplace_back(holder, observe);
  }
  const std::vector<at::Tensor> arguments = scope.placed(copies.batch(0).inputs);
  for (size_t i = 0; i < arguments.size(); ++i) flow.add_input(arguments[i], i);
  c10::IValue output;
  watch_ops([&] { output = scope.run(arguments); }, is_one_step,
            [&](const OpCall& op) {
              const std::scoped_lock lock(mutex);
              flow.add_op(op);
            });
  for (const at::Tensor& tensor : tensors_with_storage(output)) flow.add_output(tensor);
  trace.activations = flow.liveness(samples);
  return trace;
}

}  // namespace torchsmash
