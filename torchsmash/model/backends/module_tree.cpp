// The backend of a `torch::nn::Module` tree, and the members of `Model` that are about it.
#include "torchsmash/base/fail.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/backends/module_layers.h"
#include "torchsmash/runtime/module_file.h"
#include "torchsmash/runtime/serialization.h"

namespace torchsmash {
namespace {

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
  if (tree == nullptr) fail("{} is TorchScript, not a module tree", name());
  return tree->module();
}

}  // namespace torchsmash
