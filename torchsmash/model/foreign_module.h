#pragma once

#include <torch/nn/module.h>

#include <string>
#include <vector>

namespace torchsmash {

/// What a module's type says about the use of its weights.
struct LayerType {
  enum class Kind {
    kUnknown,
    kLinear,
    kTransposedLinear,  ///< Its weight is [in, out].
    kConvolution,
    kTransposedConvolution,
    kEmbedding,
    kRenormalizedEmbedding,
    kAttention,
    kRecurrent,
    kNorm,
  };

  Kind kind = Kind::kUnknown;
  int64_t groups = 1;
};

/// Stands in a module tree for a module of another language, and holds the same tensors.
struct ForeignModule : torch::nn::Module {
  using Module::Module;

  LayerType type;
  std::vector<std::string> input_names;  ///< At the root: the arguments that a batch fills.
};

}  // namespace torchsmash
