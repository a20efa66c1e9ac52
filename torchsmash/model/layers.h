#pragma once

#include <string>
#include <vector>

#include "torchsmash/data/data_module.h"
#include "torchsmash/graph/role.h"
#include "torchsmash/model/model.h"
#include "torchsmash/runtime/module_tensors.h"

namespace torchsmash {

/// Whether a weight is a language model's LM head, and how that is known.
enum class Head {
  kNo,
  kNamed,  ///< By its name, in a module tree or a checkpoint. It gets more bits by default.
  kSeen,   ///< It is tied to an embedding, or has the LM head's name in TorchScript.
};

/// What a tensor is used for.
struct Usage {
  Role role = Role::kOther;
  int64_t output_axis = 0;
  bool fusable = true;  ///< Whether a kernel will take it once it is packed.
  std::string remark;   ///< For `kOther`, why it cannot be compressed; else what is in doubt.
  Head head = Head::kNo;
  int64_t groups = 1;            ///< Of a convolution, or zero if they are unknown.
  bool reads_raw_input = false;  ///< No layer or norm lies between it and an input or a spectrum.
  bool is_unread = false;        ///< No code reads it, so its values cannot matter.
  bool is_stack = false;         ///< It is a stack of matrices, as in a mixture of experts.

  static Usage other(std::string reason) { return {.remark = std::move(reason)}; }

  /// If so, the input has a multiple of the weight's channels.
  bool may_be_grouped() const { return groups != 1; }

  /// Whether the tensor is an embedding that no matmul uses.
  bool is_embedding() const { return role == Role::kEmbedding && head == Head::kNo; }
};

/// The precision to which the default recipe falls back for a layer. Each level includes the one
/// before it.
enum class Precision { kDefault, kEightBits, kFloatActivations, kHalf, kExact };

/// The fallback with which the default recipe keeps one layer from harming the model.
struct Safeguard {
  Precision precision = Precision::kDefault;
  at::Tensor channel_scales =
      {};  ///< Per-channel scales that move from the weight into its inputs. May be undefined.
  std::string reason = {};

  /// If positive, the default precision means weights of so many bits, and static int8 inputs.
  int static_bits = 0;

  /// If positive, the default precision of any other layer means so many bits.
  int rotated_bits = 0;
};

struct Layer : ModuleTensor {
  Usage usage;
  Safeguard safeguard = {};

  /// Returns the permutation for `CompressedWeight::axes`.
  std::vector<int64_t> axes() const;

  /// Returns the path of the module that multiplies by this weight, or else the weight's name.
  std::string path() const;
};

std::vector<ModuleTensor> tensors_of(const Model& model);

/// Returns why no algorithm can compress the tensor, whatever its usage, or an empty string.
std::string never_compressed(const at::Tensor& tensor);

/// Whether the tensor has the name of an LM head.
bool is_named_as_head(const ModuleTensor& entry);

/// Returns every parameter and buffer. In a module tree, usage comes from observing the model on
/// the first batches of `data`, or else on its example inputs. For a weight that no call used as a
/// layer, it comes from the module's type.
std::vector<Layer> find_layers(const Model& model, const DataModule& data = {});

}  // namespace torchsmash
