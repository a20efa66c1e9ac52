#include "torchsmash/passes/structured/channel_graph.h"

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {

ChannelGraph::ChannelGraph(const std::vector<Layer>& layers)
    : layers_(layers), obstacles_(layers.size()), is_reached_(layers.size()) {
  coupling_.macs.resize(layers.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    const at::Tensor& tensor = layers[i].tensor();
    // An op on a virtual weight meets an unknown tensor, which blocks its channels.
    is_reached_[i] = payload_of(tensor) != nullptr || !tensor.has_storage();
    if (!is_reached_[i]) storages_.emplace(tensor.storage().unsafeGetStorageImpl(), i);
  }
}

const ChannelGraph::Tag* ChannelGraph::tag_of(const at::Tensor& tensor) const {
  const auto found =
      tensor.defined() ? tags_.find(WeakTensor(tensor.getIntrusivePtr())) : tags_.end();
  return found == tags_.end() ? nullptr : &found->second;
}

void ChannelGraph::set_tag(const at::Tensor& tensor, Tag tag) {
  tags_.insert_or_assign(WeakTensor(tensor.getIntrusivePtr()), std::move(tag));
}

std::vector<size_t> ChannelGraph::sharing(const at::Tensor& tensor) const {
  std::vector<size_t> found;
  if (!tensor.defined() || payload_of(tensor) != nullptr || !tensor.has_storage()) return found;
  const auto [begin, end] = storages_.equal_range(tensor.storage().unsafeGetStorageImpl());
  for (auto item = begin; item != end; ++item) found.push_back(item->second);
  return found;
}

bool ChannelGraph::is_stored(const at::Tensor& tensor) const { return !sharing(tensor).empty(); }

std::optional<size_t> ChannelGraph::layer_of(const at::Tensor& tensor) const {
  std::vector<size_t> found = sharing(tensor);
  std::erase_if(found, [&](size_t i) {
    const at::Tensor& stored = layers_[i].tensor();
    return stored.storage_offset() != tensor.storage_offset() || stored.numel() != tensor.numel();
  });
  return found.size() == 1 ? std::optional(found[0]) : std::nullopt;
}

ChannelSpans ChannelGraph::new_group(int64_t size, std::string obstacle) {
  parents_.push_back(parents_.size());
  coupling_.groups.push_back({size, std::move(obstacle)});
  return {{parents_.back()}};
}

size_t ChannelGraph::root_of(size_t group) const {
  while (parents_[group] != group) group = parents_[group];
  return group;
}

void ChannelGraph::unite(const ChannelSpans& first, const ChannelSpans& second,
                         std::string_view op) {
  const auto is_alike = [&](const ChannelSpan& a, const ChannelSpan& b) {
    return a.repeat == b.repeat && coupling_.groups[a.group].size == coupling_.groups[b.group].size;
  };
  if (!std::ranges::equal(first, second, is_alike)) {
    for (const ChannelSpans& each : {first, second})
      block(each, fmt::format("meet channels in another order in {}", op));
    return;
  }
  for (size_t i = 0; i < first.size(); ++i) {
    const auto [older, newer] = std::minmax({root_of(first[i].group), root_of(second[i].group)});
    parents_[newer] = older;
    block(ChannelSpans{{older}}, coupling_.groups[newer].obstacle);
  }
}

ChannelSpans ChannelGraph::read(const at::Tensor& tensor, int64_t axis, std::string_view op) {
  const Tag* tag = tag_of(tensor);
  if (tag != nullptr && tag->axis == axis) return tag->spans;
  block(tensor, fmt::format("pass {} along another axis", op));
  return new_group(tensor.size(axis), fmt::format("meet values of a fixed size in {}", op));
}

void ChannelGraph::tie(const at::Tensor& tensor, int64_t axis, const ChannelSpans& spans,
                       std::string_view op, Member::Part part) {
  if (const std::optional<size_t> layer = layer_of(tensor)) {
    const at::Tensor& stored = layers_[*layer].tensor();
    for (int64_t own = 0; own < stored.dim(); ++own) {
      if (stored.size(own) != tensor.size(axis) || stored.stride(own) != tensor.stride(axis))
        continue;
      is_reached_[*layer] = true;
      const auto known = std::ranges::find_if(coupling_.members, [&](const Member& member) {
        return member.layer == *layer && member.axis == own;
      });
      if (known == coupling_.members.end())
        return coupling_.members.push_back({*layer, own, part, spans});
      if (known->part != part) block(spans, "pass a weight that is used along both axes");
      return unite(known->spans, spans, op);
    }
  }
  if (payload_of(tensor) != nullptr)
    return block(spans, "pass a weight that is packed or masked already");
  unite(read(tensor, axis, op), spans, op);
}

void ChannelGraph::block(const ChannelSpans& spans, const std::string& obstacle) {
  for (const ChannelSpan& span : spans) {
    std::string& known = coupling_.groups[root_of(span.group)].obstacle;
    if (known.empty()) known = obstacle;
  }
}

void ChannelGraph::block(const c10::IValue& value, const std::string& obstacle) {
  value.visit([&](const c10::IValue& item) {
    if (!item.isTensor()) return false;
    if (const Tag* tag = tag_of(item.toTensor())) block(tag->spans, obstacle);
    for (const size_t layer : sharing(item.toTensor())) {
      is_reached_[layer] = true;
      if (obstacles_[layer].empty()) obstacles_[layer] = obstacle;
    }
    return true;
  });
}

void ChannelGraph::add_macs(const at::Tensor& weight, int64_t macs) {
  if (const std::optional<size_t> layer = layer_of(weight)) coupling_.macs[*layer] += macs;
}

Coupling ChannelGraph::finish() {
  for (Member& member : coupling_.members) {
    for (ChannelSpan& span : member.spans) span.group = root_of(span.group);
    block(member.spans, obstacles_[member.layer]);
  }
  // Another branch may give it channels of its size.
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (is_reached_[i] || !layers_[i].tensor().is_floating_point()) continue;
    for (ChannelGroup& group : coupling_.groups) {
      if (group.obstacle.empty() && std::ranges::count(layers_[i].tensor().sizes(), group.size) > 0)
        group.obstacle =
            fmt::format("may reach '{}', which this call did not use", layers_[i].name());
    }
  }
  return std::move(coupling_);
}

}  // namespace torchsmash
