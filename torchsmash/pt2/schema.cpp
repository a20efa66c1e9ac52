#include "torchsmash/pt2/schema.h"

#include <algorithm>
#include <utility>

#include "torchsmash/base/fail.h"

namespace torchsmash::pt2 {
namespace {

template <typename Enum>
using Coded = std::pair<int, Enum>;

constexpr Coded<at::ScalarType> kScalarTypes[] = {{1, at::kByte},
                                                  {2, at::kChar},
                                                  {3, at::kShort},
                                                  {4, at::kInt},
                                                  {5, at::kLong},
                                                  {6, at::kHalf},
                                                  {7, at::kFloat},
                                                  {8, at::kDouble},
                                                  {9, at::kComplexHalf},
                                                  {10, at::kComplexFloat},
                                                  {11, at::kComplexDouble},
                                                  {12, at::kBool},
                                                  {13, at::kBFloat16},
                                                  {28, at::kUInt16},
                                                  {29, at::kFloat8_e4m3fn},
                                                  {30, at::kFloat8_e5m2},
                                                  {31, at::kFloat8_e4m3fnuz},
                                                  {32, at::kFloat8_e5m2fnuz},
                                                  {33, at::kFloat8_e8m0fnu},
                                                  {34, at::kUInt32},
                                                  {35, at::kUInt64}};

constexpr Coded<at::MemoryFormat> kMemoryFormats[] = {{1, at::MemoryFormat::Contiguous},
                                                      {2, at::MemoryFormat::ChannelsLast},
                                                      {3, at::MemoryFormat::ChannelsLast3d},
                                                      {4, at::MemoryFormat::Preserve}};

template <typename Enum, size_t kCount>
Enum decode_enum(const Coded<Enum> (&table)[kCount], const json& code, const char* what) {
  const auto* found = std::ranges::find(table, integer_of(code), &Coded<Enum>::first);
  if (found == std::end(table)) fail("it has the unknown {} {}", what, code.dump());
  return found->second;
}

template <typename Enum, size_t kCount>
int encode_enum(const Coded<Enum> (&table)[kCount], Enum value) {
  const auto* found = std::ranges::find(table, value, &Coded<Enum>::second);
  if (found == std::end(table)) fail("a .pt2 file cannot hold {}", c10::str(value));
  return found->first;
}

const json::object_t::value_type& only_member(const json& object) {
  if (!object.is_object() || object.size() != 1)
    fail("it is damaged: {:.60} is no object with one key", object.dump());
  return *object.get_ref<const json::object_t&>().begin();
}

json constant_sizes(at::IntArrayRef sizes) {
  json list = json::array();
  for (const int64_t size : sizes) list.push_back({{"as_int", size}});
  return list;
}

}  // namespace

Tagged::Tagged(const json& object)
    : tag(only_member(object).first), value(only_member(object).second) {}

int64_t integer_of(const json& value) {
  if (!value.is_number_integer() ||
      (value.is_number_unsigned() && !std::in_range<int64_t>(value.get<uint64_t>())))
    fail("it is damaged: {:.60} is no possible integer", value.dump());
  return value.get<int64_t>();
}

const json::array_t& items_of(const json& list) { return list.get_ref<const json::array_t&>(); }

const std::string& text_of(const json& value) { return value.get_ref<const std::string&>(); }

const json& optional_member(const json& object, const char* key) {
  static const json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

int64_t example_size(const json& size) {
  const auto [tag, value] = Tagged(size);
  if (tag != "as_expr") return integer_of(value);
  const json& hint = optional_member(value, "hint");
  return hint.is_null() ? 2 : integer_of(hint.at("as_int"));
}

at::ScalarType scalar_type_of(const json& code) { return decode_enum(kScalarTypes, code, "dtype"); }

at::MemoryFormat memory_format_of(const json& code) {
  return decode_enum(kMemoryFormats, code, "memory format");
}

int code_of(at::ScalarType type) { return encode_enum(kScalarTypes, type); }

int code_of(at::MemoryFormat format) { return encode_enum(kMemoryFormats, format); }

std::optional<at::MemoryFormat> dense_format(const json& meta) {
  const std::vector<int64_t> sizes = c10::fmap(items_of(meta.at("sizes")), example_size);
  const std::vector<int64_t> strides = c10::fmap(items_of(meta.at("strides")), example_size);
  const at::Tensor example = at::empty_strided(sizes, strides, at::kMeta);
  const at::MemoryFormat format =
      example.is_contiguous() ? at::MemoryFormat::Contiguous : example.suggest_memory_format();
  return example.is_contiguous(format) ? std::optional(format) : std::nullopt;
}

json meta_of(const at::Tensor& tensor, const json& device) {
  return {{"dtype", code_of(tensor.scalar_type())},
          {"sizes", constant_sizes(tensor.sizes())},
          {"strides", constant_sizes(tensor.strides())},
          {"storage_offset", {{"as_int", tensor.storage_offset()}}},
          {"requires_grad", tensor.requires_grad()},
          {"device", device},
          {"layout", kStridedLayout}};
}

json aten_node(const std::string& target, json inputs, json output) {
  return {{"target", "torch.ops.aten." + target},
          {"inputs", std::move(inputs)},
          {"outputs", json::array({std::move(output)})},
          {"metadata", json::object()}};
}

json node_input(const std::string& name, json argument, int kind) {
  return {{"name", name}, {"arg", std::move(argument)}, {"kind", kind}};
}

}  // namespace torchsmash::pt2
