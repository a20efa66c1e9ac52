// Converts between a module with packed weights and its serialized form in a TorchScript file.
#include <torch/csrc/jit/frontend/resolver.h>
#include <torch/custom_class.h>

#include <algorithm>
#include <cctype>
#include <map>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/io/weight_entry.h"
#include "torchsmash/torchscript/graph_uses.h"
#include "torchsmash/torchscript/script_file.h"
#include "torchsmash/torchscript/slots.h"
#include "torchsmash/torchscript/step_state.h"
#include "torchsmash/torchscript/weight_op.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"
#include "torchsmash/weights/format/decoder_source.h"

namespace torchsmash {
namespace {

using nlohmann::json;

/// For a class and the name of one of its members, the name of another.
using MemberNames = std::map<std::pair<const c10::Type*, std::string>, std::string>;

constexpr int kVersion = 1;
constexpr std::string_view kPrefix = "smash_";

/// The name of an attribute's method, which its slot makes unique. All that belongs to it starts
/// with this and an underscore.
std::string decoder_of(const c10::ClassType& type, std::string attribute) {
  const size_t slot = type.getAttributeSlot(attribute);
  std::ranges::replace_if(
      attribute, [](unsigned char c) { return c > 127 || std::isalnum(c) == 0; }, '_');
  return fmt::format("{}{}_{}", kPrefix, slot, attribute);
}

std::string prefix_of(const std::string& decoder, std::optional<size_t> index) {
  return decoder + (index ? fmt::format("_{}_", *index) : "_");
}

std::string indented(std::string_view lines, int spaces) {
  std::string text;
  for (const std::string_view line : c10::split(lines, '\n')) {
    if (!line.empty()) text += fmt::format("{:{}}{}\n", "", spaces, line);
  }
  return text;
}

/// Replaces each node of the kind `from` whose class and name are in `names`, by one of the kind
/// `to`.
void redirect(const jit::Module& root, c10::Symbol from, c10::Symbol to, const MemberNames& names) {
  for (jit::GraphFunction* function : functions_of(classes_of(root))) {
    jit::Graph& graph = *function->graph();
    for (jit::Node* node : nodes_of(graph, from)) {
      const auto name = names.find({node->input(0)->type().get(), node->s(c10::attr::name)});
      if (name == names.end() || (to == c10::prim::CallMethod && name->second == function->name()))
        continue;
      jit::Node* other = node->owningGraph()
                             ->create(to, {node->input(0)})
                             ->s_(c10::attr::name, name->second)
                             ->insertBefore(node);
      node->output()->replaceAllUsesWith(other->output()->setType(node->output()->type()));
      node->destroy();
    }
    function->clear_optimized_graphs();
  }
}

/// Lets source name our ops, beside PyTorch's.
struct OurOps final : jit::NativeResolver {
  std::shared_ptr<jit::SugaredValue> resolveValue(const std::string& name,
                                                  jit::GraphFunction& function,
                                                  const jit::SourceRange& place) override {
    if (name == "torchsmash") return std::make_shared<jit::BuiltinModule>(name);
    return NativeResolver::resolveValue(name, function, place);
  }
};

class Encoder {
 public:
  Encoder(const jit::Module& root, Flavor flavor)
      : flavor_(flavor), uses_(flavor == Flavor::kRuntime ? find_uses(root) : ModuleUses()) {}

  /// All instances of a class get the same attributes, and a number that picks their own code.
  void add_decoder(const ScriptClass& owner, const std::string& attribute) {
    const std::string decoder = decoder_of(*owner.type, attribute);
    if (owner.type->hasMethod(decoder) || owner.type->hasAttribute(decoder + "_entries")) {
      fail("the class {} has the name {} already", owner.type->name()->name(), decoder);
    }
    std::vector<std::string> variants;
    for (const jit::Module& instance : owner.instances) {
      std::string code;
      json entries = json::array();
      for (const Slot& slot : own_slots(instance)) {
        if (slot.attribute == attribute && is_packed(slot.tensor))
          code += store(owner, slot, entries);
      }
      if (std::ranges::count(variants, code) == 0) variants.push_back(code);
      add(owner, instance, decoder + "_variant",
          std::ranges::find(variants, code) - variants.begin(), 0);
      add(owner, instance, decoder + "_entries",
          json{{"version", kVersion}, {"attribute", attribute}, {"weights", entries}}.dump(), "");
    }
    const c10::TypePtr type = c10::unshapedType(owner.type->getAttribute(attribute));
    std::string source = fmt::format("def {}(self) -> {}:\n  result = getattr(self, {:?})\n",
                                     decoder, type->annotation_str(), attribute);
    if (type->kind() == c10::ListType::Kind) source += "  result = result.copy()\n";
    for (size_t i = 0; i < variants.size(); ++i) {
      if (variants[i].empty()) continue;
      if (variants.size() > 1) source += fmt::format("  if self.{}_variant == {}:\n", decoder, i);
      source += indented(variants[i], variants.size() > 1 ? 4 : 2);
    }
    jit::Module(owner.instances[0])
        .define(source + "  return result\n", std::make_shared<OurOps>());
  }

 private:
  /// Sets an attribute of `instance`. If it is new, the other instances get `otherwise`.
  static void add(const ScriptClass& owner, const jit::Module& instance, const std::string& name,
                  const c10::IValue& value, const c10::IValue& otherwise) {
    if (!owner.type->hasAttribute(name)) {
      const c10::TypePtr type = c10::unshapedType(value.type());
      owner.type->addAttribute(name, otherwise.isNone() ? c10::OptionalType::create(type) : type,
                               /*is_parameter=*/false, /*is_buffer=*/value.isTensor());
      for (const jit::Module& each : owner.instances) each._ivalue()->setAttr(name, otherwise);
    }
    instance._ivalue()->setAttr(name, value);
  }

  /// Moves a packed weight into new attributes, and returns the code that decodes it.
  std::string store(const ScriptClass& owner, const Slot& slot, json& entries) {
    const std::shared_ptr<const PackedWeight> packed = source_of(slot.tensor)->packed;
    const std::string prefix = prefix_of(decoder_of(*owner.type, slot.attribute), slot.index);
    const std::string target = slot.index ? fmt::format("result[{}]", *slot.index) : "result";
    const at::Tensor like = at::empty({0}, slot.tensor.scalar_type());
    json& entry = entries.emplace_back(json{{"index", slot.index ? json(*slot.index) : json()}});
    add(owner, slot.owner, prefix + "like", like, like);
    slot.set(at::empty_like(like));
    if (flavor_ == Flavor::kRuntime) {
      const auto [place, is_new] = objects_.try_emplace(packed.get());
      if (is_new) place->second = c10::make_intrusive<ScriptWeight>(packed);
      add(owner, slot.owner, prefix + "packed", place->second, {});
      // Only the ops of layers are safe from the JIT's fuser.
      const GraphUses uses = uses_.tensors[slot.tensor.unsafeGetTensorImpl()];
      const bool as_dense = uses.is_added || !uses.other_op.empty() || !uses.layer ||
                            (!uses.fusable && packed->is_linear());
      return fmt::format("{0} = torchsmash.weight(self.{1}packed, self.{1}like, {2})\n", target,
                         prefix, as_dense ? "True" : "False");
    }
    const auto [place, is_new] = weights_.try_emplace(packed.get());
    if (is_new) place->second = packed->unpack();
    const CompressedWeight& weight = place->second;
    const WeightEntry described = WeightEntry::of(weight);
    entry["weight"] = described.to_json();
    for (const Part* part : described.parts)
      add(owner, slot.owner, prefix + std::string(part->name), weight.*part->tensor, like);
    return fmt::format("{}{} = w.to(self.{}like.dtype)\n", DecoderSource(weight, prefix).text(),
                       target, prefix);
  }

  Flavor flavor_;
  ModuleUses uses_;
  // Tied weights are stored once.
  std::map<const PackedWeight*, CompressedWeight> weights_;
  std::map<const PackedWeight*, c10::IValue> objects_;
};

/// Bakes masks in. A file holds whole storages, so this also frees parameters from one that
/// they shared with compressed weights, as those of an RNN from a GPU do.
void make_plain(const std::vector<Slot>& slots) {
  std::map<const c10::StorageImpl*, size_t> bytes_in_use;
  std::map<const c10::TensorImpl*, at::Tensor> plain;
  for (const Slot& slot : slots) {
    if (is_packed(slot.tensor) || !slot.tensor.has_storage()) continue;
    if (!plain.emplace(slot.tensor.unsafeGetTensorImpl(), dense(slot.tensor)).second) continue;
    bytes_in_use[slot.tensor.storage().unsafeGetStorageImpl()] += slot.tensor.nbytes();
  }
  for (const Slot& slot : slots) {
    const auto found = plain.find(slot.tensor.unsafeGetTensorImpl());
    if (found == plain.end() || !slot.is_parameter) continue;
    const c10::Storage& storage = found->second.storage();
    const auto used = bytes_in_use.find(storage.unsafeGetStorageImpl());
    if (used != bytes_in_use.end() && 2 * used->second < storage.nbytes())
      found->second = found->second.clone();
    found->second.set_requires_grad(slot.tensor.requires_grad());
  }
  for (const Slot& slot : slots) {
    const auto found = plain.find(slot.tensor.unsafeGetTensorImpl());
    if (found != plain.end() && !found->second.is_same(slot.tensor)) slot.set(found->second);
  }
}

class Restorer {
 public:
  /// Puts packed weights back into the attribute that `decoder` serves, and returns its name.
  std::string restore(const jit::Module& instance, const std::string& decoder) {
    const std::string owner =
        fmt::format("the weight behind {}.{}", instance.type()->name()->name(), decoder);
    try {
      const json manifest = parse_json(instance.attr(decoder + "_entries").toStringRef(), owner);
      check_version(manifest, kVersion, owner);
      check_keys(manifest, {"version", "attribute", "weights"}, owner);
      Slot slot{.owner = instance, .attribute = manifest.at("attribute").get<std::string>()};
      for (const json& entry : manifest.at("weights")) {
        check_keys(entry, {"index", "weight"}, owner);
        slot.index = entry.at("index").is_null() ? std::nullopt
                                                 : std::optional(entry["index"].get<size_t>());
        slot.set(tensor_of(instance, prefix_of(decoder, slot.index), entry, owner));
      }
      return slot.attribute;
    } catch (const json::exception& error) {
      fail("{} is damaged: {}", owner, first_line(error));
    }
  }

 private:
  at::Tensor tensor_of(const jit::Module& instance, const std::string& prefix, const json& entry,
                       const std::string& owner) {
    const at::ScalarType type = instance.attr(prefix + "like").toTensor().scalar_type();
    const bool is_portable = entry.contains("weight");
    const std::optional<WeightEntry> stored =
        is_portable ? std::optional(WeightEntry::parse(entry["weight"], owner)) : std::nullopt;
    const c10::IValue key =
        instance.attr(prefix + std::string(stored ? stored->parts[0]->name : "packed"));
    at::Tensor& tensor = tensors_[key.internalToPointer()];
    if (tensor.defined()) return tensor;
    if (!stored) return tensor = packed_tensor(key.toCustomClass<ScriptWeight>()->packed, type);
    const auto fetch = [&](const Part& part) {
      return instance.attr(prefix + std::string(part.name)).toTensor();
    };
    return tensor = packed_tensor(std::make_shared<PackedWeight>(stored->read(fetch, owner)), type);
  }

  std::map<const void*, at::Tensor> tensors_;
};

std::vector<std::string> decoders_of(const ScriptClass& owner) {
  std::vector<std::string> decoders;
  for (const jit::Function* method : owner.type->methods()) {
    const std::string& name = method->name();
    if (name.starts_with(kPrefix) && owner.type->hasAttribute(name + "_entries")) {
      decoders.push_back(name);
    }
  }
  return decoders;
}

/// Returns the classes whose decoders can be removed. A decoder must stay if another method reads
/// its parts, as after a trace.
std::vector<ScriptClass> restorable_classes(const jit::Module& root) {
  std::vector<ScriptClass> classes = classes_of(root);
  std::set<const c10::Type*> found;
  for (jit::GraphFunction* function : functions_of(classes)) {
    if (function->name().starts_with(kPrefix)) continue;
    for (jit::Node* read : nodes_of(*function->graph(), c10::prim::GetAttr)) {
      if (read->s(c10::attr::name).starts_with(kPrefix)) found.insert(read->input()->type().get());
    }
  }
  std::erase_if(classes, [&](const ScriptClass& each) { return found.contains(each.type.get()); });
  return classes;
}

}  // namespace

jit::Module with_decoders(const jit::Module& root, Flavor flavor) {
  const at::NoGradGuard no_grad;
  const jit::Module copy = copy_structure(root);
  reset_step_cache(copy);
  Encoder encoder(copy, flavor);
  make_plain(slots_of(copy));
  MemberNames decoders;
  for (const ScriptClass& each : classes_of(copy)) {
    std::set<std::string> attributes;
    for (const jit::Module& instance : each.instances) {
      for (const Slot& slot : own_slots(instance)) {
        if (is_packed(slot.tensor)) attributes.insert(slot.attribute);
      }
    }
    for (const std::string& attribute : attributes) {
      encoder.add_decoder(each, attribute);
      decoders[{each.type.get(), attribute}] = decoder_of(*each.type, attribute);
    }
  }
  redirect(copy, c10::prim::GetAttr, c10::prim::CallMethod, decoders);
  return copy;
}

bool remove_decoders(const jit::Module& root) {
  const std::vector<ScriptClass> classes = restorable_classes(root);
  Restorer restorer;
  MemberNames attributes;
  for (const ScriptClass& each : classes) {
    for (const std::string& decoder : decoders_of(each)) {
      for (const jit::Module& instance : each.instances)
        attributes[{each.type.get(), decoder}] = restorer.restore(instance, decoder);
    }
  }
  redirect(root, c10::prim::CallMethod, c10::prim::GetAttr, attributes);
  for (const ScriptClass& each : classes) {
    for (const std::string& decoder : decoders_of(each)) {
      const c10::QualifiedName method = each.type->getMethod(decoder).qualname();
      each.type->unsafeRemoveMethod(decoder);
      each.type->compilation_unit()->unsafeRemoveMethod(method);
    }
    for (size_t slot = each.type->numAttributes(); slot-- > 0;) {
      const std::string name = each.type->getAttributeName(slot);
      const auto serves = [&](const auto& item) {
        return item.first.first == each.type.get() && name.starts_with(item.first.second + '_');
      };
      if (!name.starts_with(kPrefix) || std::ranges::none_of(attributes, serves)) continue;
      for (const jit::Module& instance : each.instances) instance._ivalue()->unsafeRemoveSlot(slot);
      each.type->unsafeRemoveAttribute(name);
    }
  }
  return !attributes.empty();
}

}  // namespace torchsmash
