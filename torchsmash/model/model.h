#pragma once

#include <ATen/core/ivalue.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/base/attachments.h"
#include "torchsmash/pt2/program.h"
#include "torchsmash/runtime/batcher.h"

namespace torchsmash {

class CudaGraphs;
class ModelBackend;

namespace detail {

[[noreturn]] void fail_to_call(size_t inputs);

std::shared_ptr<const ModelBackend> module_backend(
    std::shared_ptr<torch::nn::Module> module,
    std::function<c10::IValue(std::vector<at::Tensor>&)> forward);

template <typename F, typename... Inputs>
concept ModelFunction =
    requires(F& function, Inputs&... inputs) { c10::IValue(function(inputs...)); };

/// Calls `function` with the inputs as separate tensors or, failing that, as a vector.
template <typename F>
c10::IValue call_with(F& function, std::vector<at::Tensor>& x) {
  using T = at::Tensor;
  if constexpr (ModelFunction<F, T>) {
    if (x.size() == 1) return function(x[0]);
  }
  if constexpr (ModelFunction<F, T, T>) {
    if (x.size() == 2) return function(x[0], x[1]);
  }
  if constexpr (ModelFunction<F, T, T, T>) {
    if (x.size() == 3) return function(x[0], x[1], x[2]);
  }
  if constexpr (ModelFunction<F, T, T, T, T>) {
    if (x.size() == 4) return function(x[0], x[1], x[2], x[3]);
  }
  if constexpr (!ModelFunction<F, T>) {
    if constexpr (ModelFunction<F, std::vector<T>>) return function(x);
  }
  fail_to_call(x.size());
}

/// Forwards its arguments to `M::forward`. It is not callable if `M` has no `forward`.
template <typename M>
struct OwnForward {
  M* module;

  template <typename Self = M, typename... Inputs>
  auto operator()(Inputs&... inputs) const -> decltype(std::declval<Self&>().forward(inputs...)) {
    return module->forward(inputs...);
  }
};

template <typename M>
std::shared_ptr<M> share(const std::shared_ptr<M>& module) {
  return module;
}

template <typename M>
std::shared_ptr<M> share(const torch::nn::ModuleHolder<M>& holder) {
  return holder.ptr();
}

template <std::derived_from<torch::nn::Module> M>
std::shared_ptr<M> share(M& module) {
  return {&module, [](M*) {}};
}

}  // namespace detail

/// A module tree, a `.pt2` program or a TorchScript module, and a way to call it. Copies share the
/// module.
///
/// `torch::nn::Module` has no virtual `forward`, so the constructors take it from the static type.
/// It may take one to four tensors, or a vector of them, and return what a `c10::IValue` can hold.
class Model {
 public:
  /// Calls `forward` instead of the module's own method, which may take other arguments.
  template <typename Holder, typename F>
    requires requires(Holder& holder) { detail::share(holder); }
  Model(Holder&& module, F forward)
      : backend_(detail::module_backend(
            detail::share(module),
            [call = std::move(forward)](std::vector<at::Tensor>& inputs) mutable {
              return detail::call_with(call, inputs);
            })) {}

  template <std::derived_from<torch::nn::Module> M>
  Model(const std::shared_ptr<M>& module) : Model(module, detail::OwnForward<M>{module.get()}) {}

  template <typename M>
  Model(const torch::nn::ModuleHolder<M>& holder) : Model(detail::share(holder)) {}

  /// `module` must outlive the model.
  template <std::derived_from<torch::nn::Module> M>
  Model(M& module) : Model(detail::share(module)) {}

  /// The tensors of a call go to the program's inputs in order, with nested ones flattened, and
  /// with those left out that the export fixed.
  Model(const Program& program);

  /// Like `load_program`, and restores a saved batcher.
  static Model from_program(const std::filesystem::path& path, const std::string& method = "",
                            c10::Device device = c10::kCPU);

  /// Calls `method`: by default `forward`, or else the only one. An undefined input stands for the
  /// argument's default.
  Model(const torch::jit::Module& module, const std::string& method = "");

  /// Like `load_torchscript`, and keeps the file's extra files for `SmashedModel::save`.
  static Model from_torchscript(const std::filesystem::path& path, const std::string& method = "",
                                c10::Device device = c10::kCPU);

  bool is_script() const;

  /// Each of these throws for a model of another kind.
  torch::nn::Module& module() const;
  Program program() const;
  torch::jit::Module script() const;

  /// Returns the method that was named, or an empty string for the default.
  std::string method() const;

  /// Returns the argument names of a program or a TorchScript method. A module tree has none.
  std::vector<std::string> input_names() const;

  /// The path of the output that metrics score: keys and indices joined by dots, as in "hidden.0".
  /// The default is the tensor under "logits", or else the first tensor.
  const std::string& selected_output() const { return selected_output_; }
  void select_output(std::string path) { selected_output_ = std::move(path); }

  /// The class axis of the selected output. A negative axis counts from the end. Setting it
  /// declares that the output is logits, which is otherwise inferred.
  std::optional<int64_t> class_axis() const { return class_axis_; }
  void set_class_axis(std::optional<int64_t> axis) { class_axis_ = axis; }

  /// Returns likely problems with the model, such as a trace made in training mode.
  std::vector<std::string> warnings() const;

  /// Calls the module in whatever training and gradient modes are set.
  c10::IValue forward(std::vector<at::Tensor> inputs) const;

  template <std::same_as<at::Tensor>... Inputs>
  c10::IValue forward(Inputs... inputs) const {
    return forward(std::vector<at::Tensor>{std::move(inputs)...});
  }

  /// Makes `forward` replay a CUDA graph, which it captures for each new shape of inputs. The model
  /// must then do the same work for all inputs of a shape, and gives no gradients.
  void use_cuda_graphs(bool use = true);

  /// Enables dynamic batching through a `Batcher`, which copies of the model share. `std::nullopt`
  /// disables it.
  void use_batcher(const std::optional<BatcherOptions>& options = BatcherOptions());

  /// Returns null if the model has no batcher.
  const Batcher* batcher() const { return batcher_.get(); }

  /// The model's name in reports. The default is the module's type.
  std::string name() const;
  void set_name(std::string name) { name_ = std::move(name); }

  /// Without data, `smash` uses these inputs to observe how weights are used and to check its
  /// result.
  const std::vector<at::Tensor>& example_inputs() const { return example_inputs_; }
  void set_example_inputs(std::vector<at::Tensor> inputs) { example_inputs_ = std::move(inputs); }

  /// Attachments are saved along with the weights.
  const Attachments& attachments() const { return attachments_; }
  void attach(const std::string& name, std::string text) { attachments_[name] = std::move(text); }

  /// Returns the size of the files that the model was loaded from. If there were none, or its
  /// weights have changed in size, it returns the size of the file that saving would write.
  int64_t disk_bytes() const;

  /// Returns the time that loading took, if the weights came from files and have not changed in
  /// size.
  std::optional<double> load_milliseconds() const;

  /// The backend is for the library's internal use.
  const ModelBackend& backend() const { return *backend_; }

 protected:
  /// Records that the module, as it is now, came from files of this size, in this time.
  void set_loaded_from(int64_t file_bytes, std::optional<double> milliseconds = {});

 private:
  friend class WorkingCopy;

  struct Origin {
    int64_t file_bytes = 0;
    int64_t resident_bytes = 0;
    std::optional<double> milliseconds;
  };

  bool is_as_loaded() const;

  std::shared_ptr<const ModelBackend> backend_;
  std::shared_ptr<CudaGraphs> graphs_;
  std::optional<BatcherOptions> batching_;
  std::shared_ptr<const Batcher> batcher_;
  std::string name_;
  std::string selected_output_;
  std::optional<int64_t> class_axis_;
  std::vector<at::Tensor> example_inputs_;
  Attachments attachments_;
  std::optional<Origin> origin_;
};

}  // namespace torchsmash
