// The JSON and the weights of a `.pt2` archive, and the formulas in it. No op of a file is run.
#include <caffe2/serialize/inline_container.h>

#include "tests/fuzz/harness.h"
#include "torchsmash/pt2/archive.h"
#include "torchsmash/pt2/weight_uses.h"

namespace torchsmash::fuzz {
namespace {

/// Three lines: the program, the index of its weights, and any manifest. Each weight's record has
/// the same bytes.
void program_archive(const std::string& bytes) {
  const auto [program, rest] = split_line(bytes);
  const auto [index, manifest] = split_line(rest);
  const std::filesystem::path path = file_with("", "model.pt2");
  std::map<std::string, std::string> records = {
      {"archive_format", "pt2"},
      {"archive_version", "0"},
      {pt2::program_record("model"), program},
      {pt2::index_record("model", false), index},
      {pt2::index_record("model", true), R"({"config":{}})"}};
  if (!manifest.empty()) records[pt2::kManifestRecord] = manifest;
  for (const char* name : {"weight_0", "weight_1", "weight_2"})
    records[pt2::tensor_folder(false) + name] = std::string(96, '!');
  caffe2::serialize::PyTorchStreamWriter writer(path.string());
  for (const auto& [name, text] : records) writer.writeRecord(name, text.data(), text.size());
  writer.writeEndOfFile();

  const pt2::Archive archive = pt2::read_archive(path, at::kCPU);
  pt2::find_uses(archive);
  const pt2::InputCheck& check = archive.method("").input_check();
  check.fitting_batch(check.example(at::kMeta), 1);
}

void guard(const std::string& text) {
  const auto formula = pt2::SizeFormula::of_guard(text, {"x", "n"});
  if (formula.symbols().empty()) formula.evaluate({}, {at::empty({3, 0}), 5});
}

}  // namespace
}  // namespace torchsmash::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace torchsmash::fuzz;
  return run(data, size, {program_archive, guard});
}
