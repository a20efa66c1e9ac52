#pragma once

#include <map>
#include <optional>
#include <string>

#include "torchsmash/passes/structured/coupling.h"

namespace torchsmash {

/// What is known of channels while a call is followed. An obstacle is worded to follow "they".
class ChannelGraph {
 public:
  /// An activation's one axis that layers made.
  struct Tag {
    int64_t axis = 0;
    ChannelSpans spans;
  };

  explicit ChannelGraph(const std::vector<Layer>& layers);

  /// Null for a tensor that carries no such channels.
  const Tag* tag_of(const at::Tensor& tensor) const;
  void set_tag(const at::Tensor& tensor, Tag tag);

  /// Whether the tensor shows the memory of a parameter or buffer.
  bool is_stored(const at::Tensor& tensor) const;

  ChannelSpans new_group(int64_t size, std::string obstacle = "");

  /// What `op` reads along an axis of an activation. Channels on another axis are blocked.
  ChannelSpans read(const at::Tensor& tensor, int64_t axis, std::string_view op);

  /// Makes an axis of any tensor go with `spans`.
  void tie(const at::Tensor& tensor, int64_t axis, const ChannelSpans& spans, std::string_view op,
           Member::Part part = Member::Part::kFollower);

  /// Keeps all channels of all tensors in `value`.
  void block(const c10::IValue& value, const std::string& obstacle);
  void block(const ChannelSpans& spans, const std::string& obstacle);

  void add_macs(const at::Tensor& weight, int64_t macs);

  Coupling finish();

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  /// The layers on the tensor's storage.
  std::vector<size_t> sharing(const at::Tensor& tensor) const;

  /// The one that it shows whole, if it is an ordinary tensor.
  std::optional<size_t> layer_of(const at::Tensor& tensor) const;

  size_t root_of(size_t group) const;
  void unite(const ChannelSpans& first, const ChannelSpans& second, std::string_view op);

  const std::vector<Layer>& layers_;
  std::multimap<const c10::StorageImpl*, size_t> storages_;
  std::map<WeakTensor, Tag> tags_;
  std::vector<size_t> parents_;         ///< Of the groups that were united.
  std::vector<std::string> obstacles_;  ///< For each layer, what keeps all of its axes.
  std::vector<bool> is_reached_;
  Coupling coupling_;
};

}  // namespace torchsmash
