#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <string>
#include <tuple>
#include <vector>

namespace torchsmash {

/// A parameter or buffer. Tied ones appear once, with all their names.
struct ModuleTensor {
  std::vector<std::string> names;

  /// The distinct tensors that a change must reach. The first is the one that `forward` reads.
  std::vector<at::Tensor> holders;

  const torch::nn::Module* owner = nullptr;  ///< The first name's module; null in TorchScript.
  bool is_parameter = false;

  const std::string& name() const { return names.front(); }
  const at::Tensor& tensor() const { return holders.front(); }
};

using ModuleVisitor = std::function<void(const std::string&, const torch::nn::Module&)>;

/// Visits `root` and every module below it, parents first, with the prefix of its tensors' names.
void for_each_module(const torch::nn::Module& root, const ModuleVisitor& visit);

/// Returns the parameters and buffers in the order of registration.
std::vector<ModuleTensor> tensors_of(const torch::nn::Module& root);

/// A key that is equal for tensors that view the same values, even through different TensorImpls.
using TensorIdentity = std::tuple<const void*, const void*, int64_t, std::vector<int64_t>,
                                  std::vector<int64_t>, at::ScalarType>;
TensorIdentity identity_of(const at::Tensor& tensor);

/// Counts the tensors that share a storage. Python's wrapper of it, which it keeps, is not one.
size_t tensors_on(const c10::Storage& storage);

/// The memory that the values of `tensor` take, packed or not.
int64_t resident_bytes(const at::Tensor& tensor);
int64_t resident_bytes(const std::vector<ModuleTensor>& tensors);

}  // namespace torchsmash
