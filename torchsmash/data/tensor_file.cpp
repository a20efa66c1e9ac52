#include <ATen/ATen.h>

#include <algorithm>

#include "torchsmash/base/fail.h"
#include "torchsmash/data/data_module.h"
#include "torchsmash/io/safetensors.h"

namespace torchsmash {
namespace {

constexpr const char* kLabel = "label";

/// The file's name for each argument in turn. One that the file lacks is left out or undefined.
std::vector<std::string> inputs_in(const SafetensorsReader& file,
                                   const std::vector<std::string>& input_names) {
  const auto has = [&](const std::string& name) { return file.entries().contains(name); };
  std::vector<std::string> names;
  while (has(fmt::format("input.{}", names.size())))
    names.push_back(fmt::format("input.{}", names.size()));
  if (names.empty())
    names = has("input") && std::ranges::count(input_names, "input") == 0
                ? std::vector<std::string>{"input"}
                : input_names;
  while (!names.empty() && !has(names.back())) names.pop_back();
  const std::string advice =
      fmt::format("name its tensors input, or input.0, input.1 and so on{}{}, and label",
                  input_names.empty() ? "" : ", or ", fmt::join(input_names, ", "));
  for (const auto& [name, entry] : file.entries()) {
    if (name != kLabel && std::ranges::count(names, name) == 0)
      fail("{} holds {:?}, which is no input; {}", file.name(), name, advice);
  }
  if (names.empty() || !has(names[0])) fail("{} lacks the first input; {}", file.name(), advice);
  return names;
}

}  // namespace

DataModule DataModule::from_safetensors(const std::filesystem::path& path,
                                        const std::vector<std::string>& input_names,
                                        int64_t batch_size) {
  if (batch_size < 1) fail("the batch size must be at least 1, not {}", batch_size);
  const SafetensorsReader file(path);
  const std::vector<std::string> names = inputs_in(file, input_names);
  const std::vector<int64_t>& first = file.entries().at(names[0]).shape;
  if (first.empty() || std::ranges::count(first, 0) > 0) fail("{} has no samples", file.name());
  const int64_t samples = first[0];
  std::vector<Batch> batches((samples - 1) / batch_size + 1);
  const auto split = [&](const std::string& name) {
    if (!file.entries().contains(name)) return std::vector<at::Tensor>(batches.size());
    const at::Tensor all = file.read(name);
    if (all.dim() == 0 || all.size(0) != samples) {
      fail("{} has {} samples of {:?}, but {:?} has shape {}", file.name(), samples, names[0], name,
           all.sizes().vec());
    }
    return all.split(std::min(batch_size, samples));
  };
  for (const std::string& name : names) {
    const std::vector<at::Tensor> parts = split(name);
    for (size_t i = 0; i < batches.size(); ++i) batches[i].inputs.push_back(parts[i]);
  }
  const std::vector<at::Tensor> labels = split(kLabel);
  for (size_t i = 0; i < batches.size(); ++i) batches[i].labels = labels[i];
  return DataModule(std::move(batches), {{"samples", samples}, {"batch_size", batch_size}});
}

}  // namespace torchsmash
