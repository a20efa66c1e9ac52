#include "torchsmash/config/plan.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/base/options.h"
#include "torchsmash/base/text.h"
#include "torchsmash/config/choice_json.h"
#include "torchsmash/weights/format/trellis.h"

namespace torchsmash {
namespace {

using nlohmann::json;

constexpr int kVersion = 1;
constexpr std::array kCodebooks = {"none", "nf4", "iq4_nl", "trellis"};  // As in `Rtn::Codebook`.

/// Returns a validated, normalized value for every key.
json read_keys(const json& given) {
  static const std::vector<Option> options = {
      {"bits", 0, "", {"16"}, 2, 8},
      {"group_size", 32, "", {"row"}, 1, INT64_MAX},
      {"codebook", "none", "", {kCodebooks.begin(), kCodebooks.end()}},
      {"sparsity", 0.0, "", {}, 0, 1},
      {"pattern", "none", "", {"none"}, 1, 4096, ':'},
      {"activation_bits", 0, "", {"none"}, 2, 8}};
  if (!given.is_object()) fail("it must be an object such as {{\"bits\": 4}}");
  json values = json::object();
  for (const auto& [key, value] : given.items()) {
    const auto option = std::ranges::find(options, normalized(key), &Option::name);
    if (option == options.end()) fail_unknown("key", key, names_of(options, &Option::name));
    const std::optional<json> plain =
        option->parse(option->name == "bits" && value == 16 ? json("16") : value);
    if (!plain) fail("{} must be {}, not {}", key, option->allowed(), shown(value));
    if (!values.emplace(option->name, *plain).second) fail("{} is given twice", key);
  }
  if (!values.contains("bits")) fail("bits is missing");
  for (const Option& option : options) values.emplace(option.name, option.default_value);
  return values;
}

}  // namespace

json choice_json(const LayerChoice& choice) {
  json result = {{"bits", choice.bits}};
  if (choice.bits != 16)
    result["group_size"] =
        choice.group_size == Rtn::kWholeRow ? json("row") : json(choice.group_size);
  if (choice.codebook != Rtn::Codebook::kNone)
    result["codebook"] = kCodebooks.at(static_cast<size_t>(choice.codebook));
  if (choice.sparsity != 0) result["sparsity"] = choice.sparsity;
  if (choice.pattern != NmPattern{})
    result["pattern"] = fmt::format("{}:{}", choice.pattern.kept, choice.pattern.run);
  if (choice.activation_bits != 0) result["activation_bits"] = choice.activation_bits;
  return result;
}

LayerChoice parse_choice(const nlohmann::json& json) {
  const nlohmann::json values = read_keys(json);
  const auto number = [&](const char* key, int64_t word) {
    return values[key].is_string() ? word : values[key].get<int64_t>();
  };
  LayerChoice choice{.bits = static_cast<int>(number("bits", 16)),
                     .group_size = number("group_size", Rtn::kWholeRow),
                     .sparsity = values["sparsity"].get<double>(),
                     .activation_bits = static_cast<int>(number("activation_bits", 0))};
  choice.codebook = static_cast<Rtn::Codebook>(
      std::ranges::find(kCodebooks, values["codebook"].get<std::string>()) - kCodebooks.begin());
  if (values["pattern"] != "none") {
    const auto [kept, run] = split_pair(values["pattern"]);
    if (kept >= run)
      fail("pattern {}:{} prunes nothing: N:M keeps N of every M weights", kept, run);
    if (choice.sparsity != 0) fail("it has both a sparsity and a pattern");
    choice.pattern = {static_cast<int>(kept), static_cast<int>(run)};
  }
  if (choice.codebook == Rtn::Codebook::kTrellis) {
    check_trellis_bits(choice.bits);
  } else if (choice.codebook != Rtn::Codebook::kNone && choice.bits != 4) {
    fail("a codebook means 4 bits, not {}", choice.bits);
  }
  if (choice.bits == 16) choice.group_size = LayerChoice().group_size;
  return choice;
}

json Plan::to_json() const {
  json all = json::object();
  for (const auto& [name, choice] : layers) all[name] = choice_json(choice);
  json result = {{"version", kVersion}, {"layers", all}};
  if (!export_target.empty()) result["for"] = export_target;
  return result;
}

// A line for each layer is easy to edit.
void Plan::save(const std::filesystem::path& path) const {
  std::vector<std::string> lines;
  lines.reserve(layers.size());
  for (const auto& [name, choice] : layers)
    lines.push_back(fmt::format("    {}: {}", json(name).dump(), choice_json(choice).dump()));
  const std::string target =
      export_target.empty() ? "" : fmt::format("  \"for\": {},\n", json(export_target).dump());
  write_whole_file(path, fmt::format("{{\n  \"version\": {},\n{}  \"layers\": {{\n{}\n  }}\n}}\n",
                                     kVersion, target, fmt::join(lines, ",\n")));
}

Plan Plan::from_json(const nlohmann::json& json) {
  if (!json.is_object()) fail("a plan must be a JSON object");
  Plan plan;
  for (const auto& [key, value] : json.items()) {
    if (normalized(key) == "version") {
      if (!Option{key, 1, "", {}, kVersion, kVersion}.parse(value))
        fail("the plan has version {}, and this release reads version {}", shown(value), kVersion);
      continue;
    }
    if (normalized(key) == "for") {
      if (!value.is_string()) fail("a plan's \"for\" must name an export, not {}", shown(value));
      plan.export_target = normalized(value.get<std::string>());
      continue;
    }
    if (normalized(key) != "layers") fail_unknown("plan key", key, {"version", "for", "layers"});
    if (!plan.layers.empty()) fail("the key {:?} is given twice", key);
    if (!value.is_object()) fail("a plan's layers must be an object, by the names of weights");
    for (const auto& [name, choice] : value.items()) {
      try {
        plan.layers[name] = parse_choice(choice);
      } catch (const Error& error) {
        fail("the plan for {:?}: {}", name, error.what());
      }
    }
  }
  if (plan.layers.empty()) fail("the plan has no layers");
  return plan;
}

Plan Plan::from_file(const std::filesystem::path& path) {
  Plan plan;
  read_json_file(path, [&](const json& content) { plan = from_json(content); });
  return plan;
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Utilization, weights, largest_activation, peak_activations,
                                   total, bops)

json Utilization::to_json() const { return *this; }

}  // namespace torchsmash
