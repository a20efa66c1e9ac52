// The building blocks of the JSON in a `.pt2` archive, as PyTorch's export schema defines them.
#pragma once

#include <ATen/core/Tensor.h>
#include <nlohmann/json.hpp>

#include <string>
#include <vector>

namespace torchsmash::pt2 {

using nlohmann::json;

/// A union, which is an object with one key.
struct Tagged {
  explicit Tagged(const json& object);

  const std::string& tag;
  const json& value;
};

/// Each of these throws for a value of another kind.
int64_t integer_of(const json& value);
const json::array_t& items_of(const json& list);
const std::string& text_of(const json& value);

/// Returns the member, or null if it is absent.
const json& optional_member(const json& object, const char* key);

/// Returns a size, or for a symbolic one the size of the example that was exported.
int64_t example_size(const json& size);

// The schema's enums are not numbered as c10's are.
at::ScalarType scalar_type_of(const json& code);
at::MemoryFormat memory_format_of(const json& code);
int code_of(at::ScalarType type);
int code_of(at::MemoryFormat format);
inline constexpr int kStridedLayout = 7;

/// The `kind` of a node's input.
inline constexpr int kPositional = 1;
inline constexpr int kKeyword = 2;

/// Returns the record that describes a tensor's dtype and layout, on a device as the file names it.
json meta_of(const at::Tensor& tensor, const json& device);

/// Returns the memory format of the example that such a record describes, if it has one.
std::optional<at::MemoryFormat> dense_format(const json& meta);

inline json tensor_argument(const std::string& name) { return {{"as_tensor", {{"name", name}}}}; }

/// `target` is as in "linear.default". Each input has a name, an argument and a kind.
json aten_node(const std::string& target, json inputs, json output);
json node_input(const std::string& name, json argument, int kind = kPositional);

}  // namespace torchsmash::pt2
