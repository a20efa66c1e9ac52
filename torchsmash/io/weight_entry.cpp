#include "torchsmash/io/weight_entry.h"

#include <algorithm>
#include <utility>

#include "torchsmash/base/fail.h"
#include "torchsmash/weights/format/codec.h"
#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {
namespace {

using nlohmann::json;

[[noreturn]] void refuse(std::string_view what, std::string_view name, std::string_view owner) {
  fail("{} has the {} {:?}, which this version of torchsmash does not know", owner, what, name);
}

/// `get` alone would cut off a fraction, and the high bits.
template <typename T>
T integer(const json& value, std::string_view owner) {
  const bool fits = value.is_number_unsigned()
                        ? std::in_range<T>(value.get<uint64_t>())
                        : value.is_number_integer() && std::in_range<T>(value.get<int64_t>());
  if (!fits) fail("{} has a damaged manifest: {:.40} is no possible integer", owner, value.dump());
  return value.get<T>();
}

void check(std::string_view owner, const std::function<void()>& validate) {
  try {
    validate();
  } catch (const Error& error) {
    fail("{} is damaged: {}", owner, error.what());
  }
}

}  // namespace

std::vector<int64_t> integers(const json& list, std::string_view owner) {
  const auto& items = list.get_ref<const json::array_t&>();
  std::vector<int64_t> all(items.size());
  std::ranges::transform(items, all.begin(),
                         [&](const json& n) { return integer<int64_t>(n, owner); });
  return all;
}

void check_keys(const json& object, std::initializer_list<std::string_view> known,
                std::string_view owner) {
  for (const auto& [key, value] : object.get_ref<const json::object_t&>()) {
    if (std::ranges::find(known, key) == known.end()) refuse("field", key, owner);
  }
}

void check_version(const json& manifest, int64_t latest, std::string_view owner) {
  const auto version = integer<int64_t>(manifest.at("version"), owner);
  if (version < 1 || version > latest) {
    fail("{} has format version {}, and this torchsmash reads up to version {}; upgrade it", owner,
         version, latest);
  }
}

WeightEntry WeightEntry::of(const CompressedWeight& weight) {
  WeightEntry entry{.weight = weight};
  for (const Part& part : kParts) {
    if (std::exchange(entry.weight.*part.tensor, at::Tensor()).defined())
      entry.parts.push_back(&part);
  }
  return entry;
}

WeightEntry WeightEntry::parse(const json& entry, const std::string& owner) try {
  check_keys(entry,
             {"shape", "axes", "bits", "group_size", "activations", "parts", "pattern", "packed",
              "rotation", "input_range", "codec"},
             owner);
  WeightEntry parsed{.packed = entry.value("packed", true)};
  CompressedWeight& weight = parsed.weight;
  weight.shape = integers(entry.at("shape"), owner);
  weight.axes = integers(entry.at("axes"), owner);
  check(owner, [&] { check_shape(weight.shape, weight.axes); });
  weight.bits = integer<int>(entry.at("bits"), owner);
  weight.group_size = integer<int64_t>(entry.at("group_size"), owner);
  if (const auto pattern = entry.find("pattern"); pattern != entry.end())
    weight.pattern = {integer<int>(pattern->at(0), owner), integer<int>(pattern->at(1), owner)};
  weight.rotation = integer<int64_t>(entry.value("rotation", json(0)), owner);
  if (const auto range = entry.find("input_range"); range != entry.end()) {
    check_keys(*range, {"bits", "step", "zero_point", "serves_skips"}, owner);
    weight.input_range = {integer<int>(range->at("bits"), owner), range->at("step"),
                          integer<int>(range->at("zero_point"), owner),
                          range->value("serves_skips", false)};
  }
  weight.codec = entry.value("codec", "");
  if (!weight.codec.empty() && find_codec(weight.codec) == nullptr)
    refuse("codec", weight.codec, owner);
  const auto activations = entry.at("activations").get<std::string>();
  if (activations != "int8" && activations != "float") refuse("activations", activations, owner);
  weight.activations = activations == "int8" ? Activations::kInt8 : Activations::kFloat;
  for (const std::string& name : entry.at("parts").get<std::vector<std::string>>()) {
    const Part* part = std::ranges::find(kParts, name, &Part::name);
    if (part == std::end(kParts)) refuse("part", name, owner);
    parsed.parts.push_back(part);
  }
  if (weight.bits == 0 ? parsed.parts.empty() : std::ranges::count(parsed.parts, &kParts[0]) == 0)
    fail("{} lacks its values", owner);
  return parsed;
} catch (const json::exception& error) {
  fail("{} has a damaged manifest: {}", owner, first_line(error));
}

json WeightEntry::to_json() const {
  json entry = {{"shape", weight.shape},
                {"axes", weight.axes},
                {"bits", weight.bits},
                {"group_size", weight.group_size},
                {"activations", weight.activations == Activations::kInt8 ? "int8" : "float"}};
  for (const Part* part : parts) entry["parts"].push_back(part->name);
  if (weight.pattern != NmPattern{}) entry["pattern"] = {weight.pattern.kept, weight.pattern.run};
  if (weight.rotation != 0) entry["rotation"] = weight.rotation;
  if (const auto [bits, step, zero_point, serves_skips] = weight.input_range; bits != 0) {
    entry["input_range"] = {{"bits", bits}, {"step", step}, {"zero_point", zero_point}};
    if (serves_skips) entry["input_range"]["serves_skips"] = true;
  }
  if (!weight.codec.empty()) entry["codec"] = weight.codec;
  if (!packed) entry["packed"] = false;
  return entry;
}

CompressedWeight WeightEntry::read(const std::function<at::Tensor(const Part&)>& fetch,
                                   const std::string& owner) const {
  CompressedWeight whole = weight;
  for (const Part* part : parts) whole.*part->tensor = fetch(*part);
  check(owner, [&] { whole.validate(); });
  return whole;
}

}  // namespace torchsmash
