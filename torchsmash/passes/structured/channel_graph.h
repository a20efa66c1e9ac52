#pragma once

#include <map>
#include <optional>
#include <string>

#include "torchsmash/passes/structured/coupling.h"

namespace torchsmash {

/// The dependency graph of channels, built while a call is traced. An obstacle is the reason why
/// channels cannot be removed, worded to follow "they".
class ChannelGraph {
 public:
  /// The one axis of an activation that holds channels produced by layers.
  struct Tag {
    int64_t axis = 0;
    ChannelSpans spans;
  };

  explicit ChannelGraph(const std::vector<Layer>& layers);

  /// Returns null for a tensor that carries no such channels.
  const Tag* tag_of(const at::Tensor& tensor) const;
  void set_tag(const at::Tensor& tensor, Tag tag);

  /// Returns whether the tensor shares its storage with a parameter or buffer.
  bool is_stored(const at::Tensor& tensor) const;

  ChannelSpans new_group(int64_t size, std::string obstacle = "");

  /// Returns the channels that `op` reads along an axis of an activation. Channels on another axis
  /// are blocked.
  ChannelSpans read(const at::Tensor& tensor, int64_t axis, std::string_view op);

  /// Couples an axis of any tensor to `spans`.
  void tie(const at::Tensor& tensor, int64_t axis, const ChannelSpans& spans, std::string_view op,
           Member::Part part = Member::Part::kFollower);

  /// Prevents the removal of any channel of the tensors in `value`.
  void block(const c10::IValue& value, const std::string& obstacle);
  void block(const ChannelSpans& spans, const std::string& obstacle);

  void add_macs(const at::Tensor& weight, int64_t macs);

  Coupling finish();

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  /// Returns the layers that share the tensor's storage.
  std::vector<size_t> sharing(const at::Tensor& tensor) const;

  /// Returns the layer of which an ordinary tensor is a complete view.
  std::optional<size_t> layer_of(const at::Tensor& tensor) const;

  size_t root_of(size_t group) const;
  void unite(const ChannelSpans& first, const ChannelSpans& second, std::string_view op);

  const std::vector<Layer>& layers_;
  std::multimap<const c10::StorageImpl*, size_t> storages_;
  std::map<WeakTensor, Tag> tags_;
  std::vector<size_t> parents_;  ///< The union-find forest of the groups.
  /// For each layer, the obstacle that blocks all of its axes.
  std::vector<std::string> obstacles_;
  std::vector<bool> is_reached_;
  Coupling coupling_;
};

}  // namespace torchsmash
