#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/modules/embedding.h>
#include <nlohmann/json.hpp>

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "torchsmash/base/target_modules.h"
#include "torchsmash/model/model.h"
#include "torchsmash/sparsity/sparsifier_state.h"

namespace torchsmash {

/// Keeps a pruning mask for each of a set of named tensors, like the class of the same name in
/// torch.ao. A subclass overrides `update_mask`.
class BaseDataSparsifier {
 public:
  /// A tensor or parameter, or the weight of an embedding. It is aliased, never copied.
  struct Data {
    Data(at::Tensor values) : tensor(std::move(values)) {}
    Data(const torch::nn::Embedding& table) : tensor(table->weight) {}
    Data(const torch::nn::EmbeddingBag& table) : tensor(table->weight) {}

    at::Tensor tensor;
  };
  using DataList = std::vector<std::pair<std::string, Data>>;

  struct AddOptions {
    bool reuse_mask = true;  ///< Whether an item that is replaced keeps its mask.
    at::Tensor mask = {};    ///< The initial mask. By default nothing is pruned.
  };

  /// `defaults` is a JSON object, and the initial config of every item.
  explicit BaseDataSparsifier(const DataList& data = {}, const nlohmann::json& defaults = nullptr);
  BaseDataSparsifier(const BaseDataSparsifier&) = delete;
  BaseDataSparsifier& operator=(const BaseDataSparsifier&) = delete;
  virtual ~BaseDataSparsifier();

  /// Adds an item. `data` is unchanged until `squash_mask`, and may be added under several names.
  /// If the name exists, the item keeps its mask and the config keys that are not given, and loses
  /// its state.
  void add_data(const std::string& name, const Data& data, const nlohmann::json& config = nullptr);
  void add_data(const std::string& name, const Data& data, const nlohmann::json& config,
                const AddOptions& options);

  /// Adds the weights that `smash` would select, under their own names, and returns the names. Each
  /// weight is masked from now on, so the model trains under the masks, which outlive the
  /// sparsifier. Each item's config gets `output_axis`, the weight's output axis.
  std::vector<std::string> add_module(const Model& model, const TargetModules& targets = {},
                                      const nlohmann::json& config = nullptr);

  /// Removes an item. A module's weight stays masked.
  void remove_data(std::string_view name);

  /// Returns the items' names in the order in which they were added.
  std::vector<std::string> names() const;

  /// Returns the original data, or a copy with the mask applied. After squashing, only the masked
  /// data is available.
  at::Tensor get_data(std::string_view name, bool return_original = true) const;

  /// Returns the live mask, which is bool, in the data's shape, and false where the data is pruned.
  /// A module sees changes to it after `step` or `set_mask`.
  at::Tensor get_mask(std::string_view name) const;

  /// Copies a tensor of the data's shape into the mask. Any non-zero value keeps an element.
  void set_mask(std::string_view name, const at::Tensor& mask);

  nlohmann::json& config(std::string_view name);
  const nlohmann::json& config(std::string_view name) const;
  ItemState& state(std::string_view name);
  const ItemState& state(std::string_view name) const;

  /// Calls `update_mask` for each item, unless updates are disabled. No item may be squashed.
  void step();
  void enable_mask_update(bool enabled) { updates_enabled_ = enabled; }

  /// Writes the zeros into the callers' tensors, or without `leave_parametrized` discards the
  /// masks. A module's weights become ordinary tensors again.
  void squash_mask() { squash_mask(names()); }
  void squash_mask(const std::vector<std::string>& names, bool leave_parametrized = true);

  /// Returns the state. As in PyTorch, its data is aliased and not copied; `SparsifierState::save`
  /// makes a snapshot.
  SparsifierState state_dict() const;

  /// With `strict`, this replaces all items. Otherwise it adds only the items whose names are new.
  ///
  /// An existing item stays aliased to its caller's tensor, and any other gets a copy. Items from
  /// `add_module` must have been added again, and their saved values go into the module.
  void load_state_dict(const SparsifierState& state, bool strict = true);

 protected:
  /// Changes the item's mask, through `get_mask` or `set_mask`. `data` is unmasked, so what was
  /// pruned can come back. Gradients are off.
  virtual void update_mask(const std::string& name, const at::Tensor& data,
                           const nlohmann::json& config) = 0;

  /// May throw to reject a config when an item is added or before a step changes anything.
  virtual void check_config(const nlohmann::json& /*config*/) const {}

 private:
  struct Item;

  Item* find(std::string_view name) const;
  Item& item(std::string_view name) const;
  Item make_item(const std::string& name, const at::Tensor& data, const nlohmann::json& config,
                 const AddOptions& options) const;
  Item restore(const SparsifierState::Item& saved) const;
  void put(Item added);

  nlohmann::json defaults_;
  std::vector<std::unique_ptr<Item>> items_;
  bool updates_enabled_ = true;
};

}  // namespace torchsmash
