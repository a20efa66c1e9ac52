#include "torchsmash/calibration/statistics_file.h"

#include "torchsmash/base/fail.h"
#include "torchsmash/base/files.h"
#include "torchsmash/base/text.h"
#include "torchsmash/calibration/statistics.h"

namespace torchsmash {
namespace {

using nlohmann::json;

/// MNN calls a layer "/layers.0/self_attn/q_proj/Linear".
std::string path_in(std::string key) {
  constexpr std::string_view kOp = "/Linear";
  if (key.ends_with(kOp)) key.resize(key.size() - kOp.size());
  if (key.starts_with('/')) key.erase(0, 1);
  std::ranges::replace(key, '/', '.');
  return key;
}

/// Finds the layer of that name, or else the only one whose name has that suffix.
size_t find_layer(const std::string& key, const std::vector<Layer>& layers) {
  const std::string path = path_in(std::string(trim(key)));
  for (const bool is_exact : {true, false}) {
    const auto matches = [&](const std::string& name) {
      return is_exact ? name == path || name == path + ".weight"
                      : name.ends_with('.' + path) || name.ends_with('.' + path + ".weight");
    };
    std::vector<size_t> found;
    for (size_t i = 0; i < layers.size(); ++i) {
      if (std::ranges::any_of(layers[i].names, matches)) found.push_back(i);
    }
    if (found.size() == 1) return found[0];
    if (found.size() > 1)
      fail("{:?} could be '{}' or '{}'", key, layers[found[0]].path(), layers[found[1]].path());
  }
  if (layers.empty()) fail("the model has no layer {:?}", key);
  fail("the model has no layer {:?}; did you mean {:?}?", key,
       nearest(path, names_of(layers, &Layer::path)));
}

at::Tensor magnitudes_in(const std::string& key, const json& value) {
  std::vector<float> numbers;
  for (json item : value.is_array() && !value.empty() ? value : json::array({value})) {
    if (item.is_string()) item = parse_scalar(item.get<std::string>());
    if (!item.is_number() || item < 0 || item > std::numeric_limits<float>::max())
      fail("{:?} must have a number that is not negative, or a list of them", key);
    numbers.push_back(item.get<float>());
  }
  return at::tensor(numbers);
}

}  // namespace

const std::vector<float>& Statistics::operator[](const std::string& layer) const {
  const auto found = std::ranges::find(entries, layer, &Entry::layer);
  if (found != entries.end()) return found->values;
  const std::vector<std::string> names = names_of(entries, &Entry::layer);
  if (names.empty()) fail("the statistics are empty");
  fail("the statistics have no layer {:?}; did you mean {:?}?", layer, nearest(layer, names));
}

std::string Statistics::to_json_text() const {
  std::vector<std::string> lines;
  for (const auto& [layer, values] : entries) {
    const std::string key = shown(layer);
    lines.push_back(per_channel ? fmt::format("    {}: {}", key, values)
                                : fmt::format("    {}: {}", key, values.at(0)));
  }
  return fmt::format("{{\n{}\n}}\n", fmt::join(lines, ",\n"));
}

void Statistics::save(const std::filesystem::path& path) const {
  write_whole_file(path, to_json_text());
}

std::vector<at::Tensor> read_statistics(const std::filesystem::path& path,
                                        const std::vector<Layer>& layers) {
  std::vector<at::Tensor> values(layers.size());
  read_json_file(path, [&](const json& content) {
    if (!content.is_object() || content.empty())
      fail("it must be an object with a value for each layer, as collect writes it");
    for (const auto& [key, value] : content.items()) {
      const size_t index = find_layer(key, layers);
      if (values[index].defined()) fail("{:?} is a second name of '{}'", key, layers[index].path());
      values[index] = magnitudes_in(key, value);
    }
  });
  return values;
}

}  // namespace torchsmash
