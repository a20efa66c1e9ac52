#include "torchsmash/cli/exporter.h"

#include <cstdlib>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/cli/processes.h"
#include "torchsmash/hub/data/sources.h"
#include "torchsmash/hub/download/repository.h"
#include "torchsmash/hub/models/architecture.h"

namespace torchsmash::cli {

bool is_published(const std::string& source) {
  std::error_code absent;
  return std::filesystem::is_directory(source, absent) || !std::filesystem::exists(source, absent);
}

bool needs_python(const std::string& source, const Common& common) {
  if (!is_published(source)) return false;
  const auto config = hub::open_repository(source, common.progress)->find("config.json");
  if (!config) return false;
  return !hub::is_implemented(parse_json(read_text_file(*config), "config.json"));
}

Exporter::~Exporter() {
  std::error_code ignored;
  if (!folder_.empty()) std::filesystem::remove_all(folder_, ignored);
}

void Exporter::add(const std::string& source, DataArguments& data,
                   std::optional<int64_t> default_max, Common& common) {
  if (common.exported.contains(source)) return;
  const char* const python = std::getenv("TORCHSMASH_EXPORTER_PYTHON");
  if (python == nullptr)
    fail(
        "'{}' must be exported to a .pt2 program, which the torchsmash command of the Python "
        "package does; see docs/python.md",
        source);
  if (folder_.empty()) {
    std::string name = std::filesystem::temp_directory_path() / "torchsmash-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) fail_system("cannot create the folder '{}'", name);
    folder_ = name;
  }
  const std::string stem = folder_ / std::to_string(common.exported.size());
  // Without -P, Python would import from the working directory.
  std::vector<std::string> command = {python, "-P", "-m", "torchsmash_tools.export",
                                      "--for-command"};
  if (data.path && !data.processor && !hub::is_tensor_file(*data.path)) {
    command.push_back("--data=" + *data.path);
    command.push_back(
        fmt::format("--samples={}", data.max_samples.value_or(default_max.value_or(INT32_MAX))));
    if (data.context) command.push_back(fmt::format("--length={}", *data.context));
    if (data.max_tokens) command.push_back(fmt::format("--max-tokens={}", *data.max_tokens));
  }
  command.insert(command.end(), {"--", source, stem + ".pt2"});
  if (const Finished exporting = run_process(command); !exporting.has_succeeded)
    fail("{}",
         exporting.output.empty() ? fmt::format("cannot export '{}'", source) : exporting.output);
  common.exported[source] = stem + ".pt2";
  if (const std::string tensors = stem + ".data.safetensors"; hub::is_file(tensors))
    data = {.path = tensors, .batch_size = data.batch_size, .ignored_label = data.ignored_label};
}

}  // namespace torchsmash::cli
