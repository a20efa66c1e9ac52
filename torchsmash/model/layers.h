#pragma once

#include <string>
#include <vector>

#include "torchsmash/data/data_module.h"
#include "torchsmash/model/model.h"
#include "torchsmash/model/role.h"
#include "torchsmash/runtime/module_tensors.h"

namespace torchsmash {

/// Whether a weight gives a language model's logits, and how that is known.
enum class Head {
  kNo,
  kNamed,  ///< By its name, in a module tree or a checkpoint. It gets more bits by default.
  kSeen,   ///< It is both looked up and multiplied, or has that name in TorchScript.
};

/// What a tensor is used for.
struct Usage {
  Role role = Role::kOther;
  int64_t output_axis = 0;
  bool fusable = true;  ///< Whether a kernel will take it once it is packed.
  std::string remark;   ///< For `kOther`, why it cannot be compressed; else what is in doubt.
  Head head = Head::kNo;
  bool may_be_grouped = false;   ///< Then its input has several times the weight's channels.
  bool reads_raw_input = false;  ///< No layer or norm lies between it and an input or a spectrum.
  bool is_unread = false;        ///< No code reads it, so its values cannot matter.
  bool is_stack = false;         ///< Its first axis runs over matrices, as in a mixture of experts.

  static Usage other(std::string reason) { return {.remark = std::move(reason)}; }

  /// Whether it is never multiplied.
  bool is_embedding() const { return role == Role::kEmbedding && head == Head::kNo; }
};

/// How far the default backs off for a layer. Each level includes the one before it.
enum class Precision { kDefault, kEightBits, kFloatActivations, kExact };

/// What the default does to keep one layer from harming the model.
struct Safeguard {
  Precision precision = Precision::kDefault;
  at::Tensor channel_scales =
      {};  ///< Move from its input channels into the inputs; may be undefined.
  std::string reason = {};
};

struct Layer : ModuleTensor {
  Usage usage;
  Safeguard safeguard = {};

  /// For `CompressedWeight::axes`.
  std::vector<int64_t> axes() const;

  /// The path of the module that multiplies by it, or else its own name.
  std::string path() const;
};

std::vector<ModuleTensor> tensors_of(const Model& model);

/// Why no algorithm can take the tensor, whatever it is used for; empty if one can.
std::string never_compressed(const at::Tensor& tensor);

/// Whether one of its names is that of a language model's output layer.
bool is_named_as_head(const ModuleTensor& entry);

/// Every parameter and buffer. In a module tree, usage comes from watching the model on the first
/// batches of `data`, or else on its example inputs. For a weight that no call used as a layer, it
/// comes from the module's type.
std::vector<Layer> find_layers(const Model& model, const DataModule& data = {});

}  // namespace torchsmash
