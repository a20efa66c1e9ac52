#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "torchsmash/base/target_modules.h"
#include "torchsmash/model/autoregressive.h"
#include "torchsmash/model/layers.h"
#include "torchsmash/model/transcriber.h"
#include "torchsmash/torchscript/flavor.h"

namespace torchsmash {

/// Hides the differences between kinds of model. Each kind is implemented by a file in `backends/`.
class ModelBackend : public std::enable_shared_from_this<ModelBackend> {
 public:
  using Rewrite = std::function<Model(const Model& copy)>;

  virtual ~ModelBackend() = default;

  virtual std::string name() const = 0;
  virtual std::vector<ModuleTensor> tensors() const = 0;

  /// Returns the tensors with their usage. `model` is the model that holds this backend.
  virtual std::vector<Layer> layers(const Model& model, const DataModule& data) const = 0;

  virtual c10::IValue call(std::vector<at::Tensor>& inputs) const = 0;
  virtual bool is_training() const = 0;
  virtual void train() const = 0;

  /// Enters eval mode. The returned function restores the training modes, and any non-tensor state
  /// that calls change.
  virtual std::function<void()> enter_eval_mode() const = 0;

  virtual int64_t file_bytes(const Attachments& attachments, Flavor flavor) const = 0;
  virtual void save(const std::filesystem::path& path, const Attachments& attachments,
                    Flavor flavor, bool is_export) const = 0;

  /// Whether a file holds a plain tensor with many zeros in a sparse encoding.
  virtual bool saves_sparse_tensors() const { return false; }

  /// Whether the model computes in its weights' dtype, so that they can be upcast to float32
  /// temporarily.
  virtual bool follows_weight_types() const { return false; }

  /// Whether a call runs the user's own C++, whose exceptions must propagate unchanged.
  virtual bool runs_user_code() const { return false; }

  /// Returns null unless the model can decode token by token.
  virtual Autoregressive* autoregressive() const { return nullptr; }

  /// Returns null unless the model recognizes speech.
  virtual Transcriber* transcriber() const { return nullptr; }

  /// Returns the batch size to which `inputs`, which hold `samples`, must be padded or split. With
  /// no inputs, the other sizes are those that the model was exported with.
  virtual int64_t fitting_batch(const std::vector<at::Tensor>& /*inputs*/, int64_t samples) const {
    return samples;
  }

  // The rest is for a model whose code can be read and edited.

  virtual bool has_graph() const { return false; }

  /// Returns a backend that shares the tensors, and whose code may be edited. `rewrite` may be
  /// null.
  virtual std::shared_ptr<const ModelBackend> working_copy(const Rewrite& /*rewrite*/) const {
    return shared_from_this();
  }

  /// Replaces the original by this working copy, for everyone who holds the original. This cannot
  /// fail.
  virtual void commit() const {}

  /// These rewrite the copy that a `Rewrite` is given, for `compile` and `step_cache`.
  virtual Model compiled() const;
  virtual Model with_step_cache(const TargetModules& blocks, int64_t interval) const;

  /// Returns a model that calls another method, on the same tensors.
  virtual Model other_method(const std::string& name) const;

  /// Makes a working copy's code take its widths from its tensors.
  virtual void allow_resizing() const {}

  /// Makes code that was placed on a GPU name the CPU again, for saving.
  virtual void forget_device() const {}

  virtual std::string method() const { return ""; }
  virtual std::vector<std::string> other_methods() const { return {}; }
  virtual std::vector<std::string> input_names() const { return {}; }
  virtual std::vector<std::string> warnings() const { return {}; }

  /// Counts the optimized executor's fused nodes by their ops. It is empty if calls do not use
  /// that.
  virtual std::map<std::string, int64_t> fused_ops() const { return {}; }

  /// Returns the model's code and settings, as text that is the same after every load.
  virtual std::vector<std::string> code() const { return {}; }

  /// The name of an attribute with weights that PyTorch has quantized, or else empty.
  virtual std::string opaque_weight() const { return ""; }
};

/// Opens a file that holds a model's code as well as its weights. Returns nothing for any other
/// path.
std::optional<Model> open_program(const std::filesystem::path& path, const std::string& method = "",
                                  c10::Device device = c10::kCPU);

}  // namespace torchsmash
