#include "torchsmash/sparsity/data_sparsifier.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <set>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/model/selection.h"
#include "torchsmash/model/working_copy.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {
namespace {

using nlohmann::json;

json as_object(const json& config) {
  if (!config.is_null() && !config.is_object()) {
    fail("a sparsifier's config must be a JSON object, not {}", config.dump());
  }
  return config.is_null() ? json::object() : config;
}

void check_shape(std::string_view name, const at::Tensor& mask, const at::Tensor& data) {
  if (!mask.defined()) fail("the mask of {:?} is undefined", name);
  if (mask.sizes() != data.sizes()) {
    fail("the mask of {:?} has shape {}, but its data has {}", name, mask.sizes().vec(),
         data.sizes().vec());
  }
}

/// Converts `mask` to a new bool tensor on the device of `data`.
at::Tensor to_mask(std::string_view name, const at::Tensor& mask, const at::Tensor& data) {
  check_shape(name, mask, data);
  const c10::InferenceMode changeable(false);
  return mask.to_dense().ne(0).to(data.device());
}

at::Tensor keep_all(const at::Tensor& data) {
  const c10::InferenceMode changeable(false);
  return at::ones(data.sizes(), at::device(data.device()).dtype(at::kBool));
}

/// How an item's mask reaches a module.
struct Attachment {
  std::vector<at::Tensor> holders;  ///< The tensors that read through it; none for other items.
  at::Tensor installed;  ///< What they were last given. It never changes, so clones may share it.
  at::Tensor others;     ///< What masks from elsewhere keep, if there are any.

  /// An undefined `own` leaves only the masks from elsewhere.
  void install(const at::Tensor& own) {
    if (holders.empty()) return;
    const c10::InferenceMode usable_in_training(false);
    const auto both = [device = holders[0].device()](const at::Tensor& a, const at::Tensor& b) {
      return a.defined() ? a.to(device) & b.to(device)
                         : b.to(device, at::kBool, false, /*copy=*/true);
    };
    const Source* current = source_of(holders[0]);
    if (current != nullptr && current->mask.defined() && !current->mask.is_same(installed)) {
      others =
          both(others, installed.defined() ? current->mask | ~installed.to(current->mask.device())
                                           : current->mask);
    }
    installed = own.defined() ? both(others, own) : others;
    for (const at::Tensor& holder : holders) {
      Source source = source_of(holder) == nullptr ? Source() : *source_of(holder);
      source.mask = installed;
      set_source(holder, std::move(source));
    }
  }
};

ItemState copy_of(ItemState state) {
  for (auto& [key, tensor] : state.tensors) {
    if (tensor.defined()) tensor = tensor.detach().clone();
  }
  return state;
}

}  // namespace

struct BaseDataSparsifier::Item {
  std::string name;
  json config;
  ItemState state;
  at::Tensor data;
  at::Tensor mask;
  Attachment module;
  bool squashed = false;

  bool in_module() const { return !module.holders.empty(); }

  void check_unpacked() const {
    if (is_packed(data))
      fail("{:?} is packed, and read-only; torchsmash::unpack undoes that", name);
  }

  at::Tensor original() const {
    check_unpacked();
    return !in_module() || source_of(data) == nullptr ? dense(data) : unmasked_values(data);
  }

  /// Gives a module the mask as it is now. This also follows the data to another device.
  void share_mask() {
    check_shape(name, mask, data);
    if (mask.scalar_type() != at::kBool || mask.device() != data.device())
      mask = to_mask(name, mask, data);
    module.install(squashed ? at::Tensor() : mask);
  }
};

BaseDataSparsifier::BaseDataSparsifier(const DataList& data, const json& defaults)
    : defaults_(as_object(defaults)) {
  for (const auto& [name, values] : data) add_data(name, values);
}

BaseDataSparsifier::~BaseDataSparsifier() = default;

BaseDataSparsifier::Item* BaseDataSparsifier::find(std::string_view name) const {
  const auto found = std::ranges::find(items_, name, &Item::name);
  return found == items_.end() ? nullptr : found->get();
}

BaseDataSparsifier::Item& BaseDataSparsifier::item(std::string_view name) const {
  if (Item* found = find(name)) return *found;
  if (items_.empty()) fail("the sparsifier has no item {:?}, nor any other", name);
  fail("the sparsifier has no item {:?}; did you mean {:?}?", name, nearest(name, names()));
}

BaseDataSparsifier::Item BaseDataSparsifier::make_item(const std::string& name,
                                                       const at::Tensor& data, const json& config,
                                                       const AddOptions& options) const {
  if (!data.defined() || data.layout() != at::kStrided) fail("{:?} is not a dense tensor", name);
  const Item* old = find(name);
  Item added{.name = name, .config = old == nullptr ? defaults_ : old->config, .data = data};
  added.check_unpacked();
  if (old != nullptr && old->in_module() && !old->squashed) {
    if (!old->data.is_same(data))
      fail("{:?} is a module's weight under a mask; squash that before replacing it", name);
    added.module = old->module;
  }
  added.config.update(as_object(config));
  check_config(added.config);
  if (options.mask.defined()) {
    added.mask = to_mask(name, options.mask, data);
  } else if (old != nullptr && options.reuse_mask) {
    if (old->mask.sizes() != data.sizes()) {
      fail("{:?} has a mask of shape {}, but the new data has {}; set reuse_mask to false", name,
           old->mask.sizes().vec(), data.sizes().vec());
    }
    added.mask = old->mask.to(data.device());
  } else {
    added.mask = keep_all(data);
  }
  return added;
}

void BaseDataSparsifier::put(Item added) {
  added.share_mask();
  if (Item* old = find(added.name)) {
    *old = std::move(added);
  } else {
    items_.push_back(std::make_unique<Item>(std::move(added)));
  }
}

void BaseDataSparsifier::add_data(const std::string& name, const Data& data, const json& config) {
  add_data(name, data, config, {});
}

void BaseDataSparsifier::add_data(const std::string& name, const Data& data, const json& config,
                                  const AddOptions& options) {
  put(make_item(name, data.tensor, config, options));
}

std::vector<std::string> BaseDataSparsifier::add_module(const Model& model,
                                                        const TargetModules& targets,
                                                        const json& config) {
  const WorkingCopy working(model);
  const std::vector<Layer> layers = find_layers(working.model());
  const std::vector<bool> chosen = select(layers, targets);
  std::vector<Item> added;
  for (size_t i = 0; i < layers.size(); ++i) {
    const Layer& layer = layers[i];
    if (!chosen[i] || layer.usage.role == Role::kOther) continue;
    json own = as_object(config);
    own.emplace("output_axis", layer.usage.output_axis);
    added.push_back(make_item(layer.name(), layer.tensor(), own, {}));
    added.back().module.holders = layer.holders;
  }
  if (added.empty()) {
    fail("there is no linear, convolution, embedding, attention or recurrent weight to mask");
  }
  working.commit();
  std::vector<std::string> result = names_of(added, &Item::name);
  for (Item& weight : added) put(std::move(weight));
  return result;
}

void BaseDataSparsifier::remove_data(std::string_view name) {
  items_.erase(std::ranges::find(items_, &item(name), [](const auto& each) { return each.get(); }));
}

std::vector<std::string> BaseDataSparsifier::names() const { return names_of(items_, &Item::name); }

at::Tensor BaseDataSparsifier::get_data(std::string_view name, bool return_original) const {
  const Item& found = item(name);
  if (found.squashed && return_original) fail("{:?} was squashed, so its original is gone", name);
  if (found.squashed) return found.data;
  if (return_original) return found.original();
  check_shape(name, found.mask, found.data);
  return found.original().masked_fill(found.mask.logical_not().to(found.data.device()), 0);
}

at::Tensor BaseDataSparsifier::get_mask(std::string_view name) const { return item(name).mask; }

void BaseDataSparsifier::set_mask(std::string_view name, const at::Tensor& mask) {
  Item& found = item(name);
  if (found.squashed) fail("{:?} was squashed; add it again to give it a mask", name);
  found.check_unpacked();
  const at::Tensor kept = to_mask(name, mask, found.data);
  if (found.mask.sizes() == kept.sizes()) {
    found.mask.copy_(kept);
  } else {
    found.mask = kept;
  }
  found.share_mask();
}

json& BaseDataSparsifier::config(std::string_view name) { return item(name).config; }
const json& BaseDataSparsifier::config(std::string_view name) const { return item(name).config; }
ItemState& BaseDataSparsifier::state(std::string_view name) { return item(name).state; }
const ItemState& BaseDataSparsifier::state(std::string_view name) const { return item(name).state; }

void BaseDataSparsifier::step() {
  if (!updates_enabled_) return;
  for (const auto& each : items_) {
    if (each->squashed) fail("{:?} was squashed; add it again to go on pruning", each->name);
    each->check_unpacked();
    check_config(each->config);
  }
  const at::NoGradGuard no_grad;
  for (const std::string& name : names()) {
    Item& each = item(name);
    if (each.mask.device() != each.data.device()) each.share_mask();
    update_mask(name, each.original(), each.config);
    each.share_mask();
  }
}

void BaseDataSparsifier::squash_mask(const std::vector<std::string>& names,
                                     bool leave_parametrized) {
  for (const std::string& name : names) {
    const Item& found = item(name);
    if (found.squashed) continue;
    found.check_unpacked();
    check_shape(name, found.mask, found.data);
  }
  for (const std::string& name : names) {
    Item& found = item(name);
    if (found.squashed) continue;
    const c10::InferenceMode as_created(found.data.is_inference());
    const at::NoGradGuard no_grad;
    if (leave_parametrized)
      found.data.masked_fill_(found.mask.logical_not().to(found.data.device()), 0);
    if (!leave_parametrized) found.mask = keep_all(found.data);
    found.squashed = true;
    found.share_mask();
  }
}

SparsifierState BaseDataSparsifier::state_dict() const {
  SparsifierState saved;
  for (const auto& each : items_) {
    saved.items.push_back({.name = each->name,
                           .config = each->config,
                           .state = copy_of(each->state),
                           .data = each->original().detach(),
                           .mask = each->mask.to_sparse(),
                           .in_module = each->in_module(),
                           .squashed = each->squashed});
  }
  return saved;
}

BaseDataSparsifier::Item BaseDataSparsifier::restore(const SparsifierState::Item& saved) const {
  if (!saved.data.defined()) fail("the state has no data for {:?}", saved.name);
  if (!saved.config.is_object()) fail("the state has no config for {:?}", saved.name);
  check_config(saved.config);
  Item restored{.name = saved.name,
                .config = saved.config,
                .state = copy_of(saved.state),
                .squashed = saved.squashed};
  const Item* old = find(saved.name);
  if (saved.in_module && (old == nullptr || !old->in_module())) {
    fail("{:?} is a module's weight; call add_module, and then load the state with strict",
         saved.name);
  }
  if (old == nullptr || (saved.squashed && !old->in_module())) {
    restored.data = saved.data.detach().clone();
  } else {
    old->check_unpacked();
    if (old->data.sizes() != saved.data.sizes()) {
      fail("{:?} has shape {} in the state, but {} here", saved.name, saved.data.sizes().vec(),
           old->data.sizes().vec());
    }
    restored.data = old->data;
    restored.module = old->module;
  }
  restored.mask = to_mask(saved.name, saved.mask, restored.data);
  return restored;
}

void BaseDataSparsifier::load_state_dict(const SparsifierState& state, bool strict) {
  const at::NoGradGuard no_grad;
  std::vector<Item> restored;
  std::set<std::string> saved_names;
  for (const SparsifierState::Item& saved : state.items) {
    if (!saved_names.insert(saved.name).second) fail("the state has {:?} twice", saved.name);
    if (strict || find(saved.name) == nullptr) restored.push_back(restore(saved));
  }
  if (strict) {
    for (const auto& each : items_) {
      if (each->in_module() && !each->squashed && !saved_names.contains(each->name)) {
        fail("the state lacks {:?}, which is a module's weight under a mask", each->name);
      }
    }
    items_.clear();
  }
  for (Item& each : restored) {
    if (each.in_module()) each.data.copy_(state[each.name].data);
    put(std::move(each));
  }
}

}  // namespace torchsmash
