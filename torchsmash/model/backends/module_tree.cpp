// The backend of a `torch::nn::Module` tree, and the members of `Model` that are about it.
#include <torch/nn/modules.h>

#include <deque>
#include <mutex>
#include <optional>

#include "torchsmash/base/fail.h"
#include "torchsmash/graph/op_table.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/foreign_module.h"
#include "torchsmash/model/inference.h"
#include "torchsmash/model/scoped_float32.h"
#include "torchsmash/runtime/module_file.h"
#include "torchsmash/runtime/serialization.h"
#include "torchsmash/weights/dispatch/observer.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cpu_convolution.h"

namespace torchsmash {
namespace {

namespace nn = torch::nn;
using Kind = WeightUse::Kind;

template <typename... Types>
bool is_any(const nn::Module& module) {
  return (... || (module.as<Types>() != nullptr));
}

template <typename... Types>
int64_t groups_of(const nn::Module& module) {
  return std::max({(module.as<Types>() == nullptr ? 1 : module.as<Types>()->options.groups())...});
}

template <typename... Types>
bool renormalizes(const nn::Module& module) {
  return (... || (module.as<Types>() != nullptr && module.as<Types>()->options.max_norm()));
}

std::string why_not_compressed(const ModuleTensor& entry) {
  return entry.is_parameter ? never_compressed(entry.tensor()) : "a buffer";
}

LayerType type_of(const nn::Module& module) {
  using enum LayerType::Kind;
  if (const auto* foreign = module.as<ForeignModule>()) return foreign->type;
  if (is_any<nn::Linear>(module)) return {kLinear};
  if (is_any<nn::Conv1d, nn::Conv2d, nn::Conv3d>(module))
    return {kConvolution, groups_of<nn::Conv1d, nn::Conv2d, nn::Conv3d>(module)};
  if (is_any<nn::ConvTranspose1d, nn::ConvTranspose2d, nn::ConvTranspose3d>(module))
    return {kTransposedConvolution};
  if (renormalizes<nn::Embedding, nn::EmbeddingBag>(module)) return {kRenormalizedEmbedding};
  if (is_any<nn::Embedding, nn::EmbeddingBag>(module)) return {kEmbedding};
  if (is_any<nn::MultiheadAttention>(module)) return {kAttention};
  if (is_any<nn::LSTM, nn::GRU, nn::RNN, nn::LSTMCell, nn::GRUCell, nn::RNNCell>(module))
    return {kRecurrent};
  return {is_any<nn::LayerNorm>(module) ? kNorm : kUnknown};
}

std::optional<Usage> usage_by_type(const nn::Module& owner, at::IntArrayRef shape) {
  using enum LayerType::Kind;
  switch (const auto [kind, groups] = type_of(owner); kind) {
    case kLinear:
      return Usage{Role::kLinear};
    case kTransposedLinear:
      return Usage{Role::kLinear, 1};
    case kConvolution:
      return Usage{.role = Role::kConvolution,
                   .fusable = suits_cpu_kernels(shape, groups),
                   .groups = groups};
    case kTransposedConvolution:
      return Usage{Role::kConvolution, 1, false};
    case kEmbedding:
      return Usage{Role::kEmbedding};
    case kRenormalizedEmbedding:
      return Usage::other("max_norm rewrites it in every call");
    case kAttention:
      return shape.size() == 2 ? Usage{Role::kAttention} : Usage::other("a bias");
    case kRecurrent:
      return Usage{Role::kRecurrent};
    case kNorm:
      return Usage::other("part of a norm");
    case kUnknown:
      break;
  }
  return std::nullopt;
}

/// How the probe calls used one weight.
struct Seen {
  std::optional<Usage> as_layer;
  std::string other_op;
  std::string writing_op;

  void record(const WeightUse& use) {
    if (use.kind == Kind::kWrite) {
      writing_op = use.op;
    } else if (use.kind == Kind::kOther) {
      other_op = use.op;
    } else if (!as_layer) {
      const Role role = use.kind == Kind::kMatmul   ? Role::kLinear
                        : use.kind == Kind::kLookup ? Role::kEmbedding
                                                    : Role::kConvolution;
      as_layer = Usage{role, use.output_axis, use.fusable};
      if (use.geometry != nullptr) as_layer->groups = use.geometry->groups;
    } else if (as_layer->output_axis != use.output_axis) {
      as_layer->remark = "used along both axes; the second use reads it densely";
    } else if (as_layer->role == Role::kEmbedding && use.kind == Kind::kMatmul) {
      as_layer->head = Head::kSeen;
    }
  }
};

Usage decide(const Layer& layer, const Seen& seen, bool probed) {
  if (const std::string reason = why_not_compressed(layer); !reason.empty())
    return Usage::other(reason);
  if (!seen.writing_op.empty())
    return Usage::other(fmt::format("{} writes to it or to a copy", seen.writing_op));
  std::optional<Usage> typed = usage_by_type(*layer.owner, layer.tensor().sizes());
  if (seen.as_layer) {
    Usage usage = *seen.as_layer;
    if (typed && (typed->role == Role::kAttention || typed->role == Role::kRecurrent)) {
      usage.role = typed->role;
    }
    return usage;
  }
  if (typed) {
    typed->fusable = typed->fusable && seen.other_op.empty();
    if (probed && typed->role != Role::kOther && seen.other_op.empty()) {
      typed->remark = "the data never reached it; forward may read a copy or an earlier view";
    }
    return *typed;
  }
  if (may_be_stack(layer.tensor().sizes()) &&
      op_info(seen.other_op.substr(0, seen.other_op.find('.'))).reads_stack)
    return {.role = Role::kLinear, .fusable = false, .is_stack = true};
  if (!seen.other_op.empty())
    return Usage::other(fmt::format("read by {}, not as a layer", seen.other_op));
  const std::string_view doubt = probed ? "the data never reached it" : "no data shows its use";
  if (layer.tensor().dim() > 2) return Usage::other(std::string(doubt));
  return {.role = Role::kLinear, .remark = fmt::format("taken as [out, in], since {}", doubt)};
}

std::vector<std::vector<at::Tensor>> probes_of(const Model& model, const DataModule& data) {
  constexpr int64_t kMaxBatches = 4;
  std::vector<std::vector<at::Tensor>> probes;
  for (int64_t i = 0; i < std::min(kMaxBatches, data.size()); ++i)
    probes.push_back(data.batch(i).inputs);
  if (probes.empty() && !model.example_inputs().empty()) {
    probes.push_back(DataModule({{model.example_inputs()}}).batch(0).inputs);
  }
  return probes;
}

/// Finds the layers of a module tree, by observing its calls and from the types of its modules.
std::vector<Layer> find_module_layers(const Model& model, const DataModule& data) {
  const auto probes = probes_of(model, data);
  std::vector<Layer> layers;
  for (ModuleTensor& entry : tensors_of(model.module())) layers.push_back({std::move(entry)});
  std::vector<Seen> seen(layers.size());
  if (!probes.empty()) {
    const ScopedFloat32 as_float32(model, probes[0], ScopedFloat32::When::kOnUse);
    std::mutex mutex;  // The model may run branches on threads of its own.
    std::deque<ScopedObserver> observers;
    for (size_t i = 0; i < layers.size(); ++i) {
      if (!why_not_compressed(layers[i]).empty()) continue;
      for (const at::Tensor& holder : layers[i].holders) {
        observers.emplace_back(holder, [&, i](const WeightUse& use) {
          const std::scoped_lock lock(mutex);
          seen[i].record(use);
        });
      }
    }
    const InferenceScope scope(model);
    for (const auto& inputs : probes) scope.run(inputs);
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    layers[i].usage = decide(layers[i], seen[i], !probes.empty());
    if (is_named_as_head(layers[i])) layers[i].usage.head = Head::kNamed;
  }
  // There is no graph to read, but a module usually registers its first layer first.
  const auto first = std::ranges::find_if(
      layers, [](const Layer& layer) { return layer.usage.role != Role::kOther; });
  if (first != layers.end() && first->usage.role != Role::kEmbedding)
    first->usage.reads_raw_input = true;
  return layers;
}

using Forward = std::function<c10::IValue(std::vector<at::Tensor>&)>;

class ModuleTreeBackend final : public ModelBackend {
 public:
  ModuleTreeBackend(std::shared_ptr<torch::nn::Module> module, Forward forward)
      : module_(std::move(module)), forward_(std::move(forward)) {}

  torch::nn::Module& module() const { return *module_; }

  std::string name() const override { return module_->name(); }
  std::vector<ModuleTensor> tensors() const override { return tensors_of(*module_); }
  c10::IValue call(std::vector<at::Tensor>& inputs) const override { return forward_(inputs); }
  bool is_training() const override { return module_->is_training(); }
  void train() const override { module_->train(); }
  bool saves_sparse_tensors() const override { return true; }
  bool follows_weight_types() const override { return true; }
  bool runs_user_code() const override { return true; }
  Autoregressive* autoregressive() const override {
    return dynamic_cast<Autoregressive*>(module_.get());
  }
  Transcriber* transcriber() const override { return dynamic_cast<Transcriber*>(module_.get()); }

  std::vector<std::string> input_names() const override {
    const auto* foreign = module_->as<ForeignModule>();
    return foreign == nullptr ? std::vector<std::string>() : foreign->input_names;
  }

  std::vector<Layer> layers(const Model& model, const DataModule& data) const override {
    return find_module_layers(model, data);
  }

  std::function<void()> enter_eval_mode() const override {
    std::vector<std::pair<torch::nn::Module*, bool>> modes;
    module_->apply(
        [&](torch::nn::Module& module) { modes.emplace_back(&module, module.is_training()); });
    module_->eval();
    return [modes] {
      // Parents come first, and `train` sets their children too.
      for (const auto& [module, training] : modes) {
        if (module->is_training() != training) module->train(training);
      }
    };
  }

  int64_t file_bytes(const Attachments& attachments, Flavor /*flavor*/) const override {
    return module_file_bytes(*module_, attachments);
  }

  void save(const std::filesystem::path& path, const Attachments& attachments, Flavor flavor,
            bool /*is_export*/) const override {
    if (flavor != Flavor::kPortable) fail("only TorchScript has a runtime flavor");
    torchsmash::save(*module_, path, attachments);
  }

 private:
  std::shared_ptr<torch::nn::Module> module_;
  Forward forward_;
};

}  // namespace

void detail::fail_to_call(size_t inputs) {
  fail(
      "the model's forward cannot be called with {} tensor{}, or returns something other than "
      "tensors; pass Model(module, callable)",
      inputs, inputs == 1 ? "" : "s");
}

std::shared_ptr<const ModelBackend> detail::module_backend(
    std::shared_ptr<torch::nn::Module> module, Forward forward) {
  if (module == nullptr) fail("the module is null");
  return std::make_shared<ModuleTreeBackend>(std::move(module), std::move(forward));
}

torch::nn::Module& Model::module() const {
  const auto* tree = dynamic_cast<const ModuleTreeBackend*>(backend_.get());
  if (tree == nullptr) fail("{} is not a module tree", name());
  return tree->module();
}

}  // namespace torchsmash
